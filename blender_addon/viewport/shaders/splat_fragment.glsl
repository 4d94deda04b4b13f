/* Evaluates a Gaussian at one pixel, with premultiplied alpha. */

void main() {
  float alpha = min(MAX_ALPHA, v_splat_color.a * exp(-0.5 * dot(v_offset_sigmas, v_offset_sigmas)));
  float scene_depth = texelFetch(u_scene_depth, ivec2(gl_FragCoord.xy), 0).r;
  /* Blending is premultiplied, so zero alpha leaves the pixel unchanged. */
  if (alpha < MIN_ALPHA || v_depth > scene_depth) {
    alpha = 0.0;
  }
  out_color = vec4(v_splat_color.rgb * alpha, alpha);
}
