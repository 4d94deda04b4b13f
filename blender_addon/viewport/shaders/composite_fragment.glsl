/* Blends the image of the splats over the viewport, alone or compared with the original's. */

/* Blender displays an add-on's drawing with a gamma of 2.2, and not with the sRGB curve. */
vec3 decode_gamma(vec3 encoded) {
  return pow(clamp(encoded, vec3(0.0), vec3(1.0)), vec3(2.2));
}

void main() {
  vec2 image_size = vec2(textureSize(u_result, 0));
  ivec2 pixel = ivec2(v_uv * image_size);
  vec4 color = texelFetch(u_result, pixel, 0);
  vec4 original_color = texelFetch(u_original, pixel, 0);
  if (u_gain > 0.0) {
    float coverage = max(color.a, original_color.a);
    vec3 difference = min(color.rgb, vec3(1.0)) - min(original_color.rgb, vec3(1.0));
    color = vec4(0.5 * coverage + u_gain * difference, coverage);
  } else if (u_split > 0.0) {
    int divider_x = int(u_split * image_size.x);
    if (pixel.x < divider_x) {
      color = original_color;
    } else if (pixel.x == divider_x) {
      color = vec4(1.0);
    }
  }

  /* Gaussians blend in sRGB and the viewport blends in linear space. The conversion is exact over u_background. */
  float transmittance = decode_gamma(vec3(1.0 - color.a)).r;
  vec3 composited = decode_gamma(color.rgb + (1.0 - color.a) * u_background);
  vec3 foreground = composited - transmittance * decode_gamma(u_background);
  out_color = vec4(max(foreground, vec3(0.0)), 1.0 - transmittance);
}
