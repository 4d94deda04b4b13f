/* Projects each Gaussian, and emits the quad that covers its footprint. */

/* PackedAsset, in texture_packing.py, describes what each texel holds. */
vec4 fetch_gaussian_texel(int first_row, int texel_index) {
  int width = textureSize(u_gaussians, 0).x;
  return texelFetch(u_gaussians, ivec2(texel_index % width, first_row + texel_index / width), 0);
}

/* Columns 0 to 3 hold the model-view matrix, 4 to 6 the view-to-SH rotation, and 7 the atlas layout.
 * Columns 8 to 10 hold the rows of the color matrix, and 11 the tint color and whether u_marks applies. */
vec4 fetch_object_data(int object_index, int column) {
  return texelFetch(u_objects, ivec2(column, object_index), 0);
}

/* Each float packs two 12-bit SH coefficients, and the result is in [-1, 1]. */
float fetch_sh_coefficient(int first_row, int first_texel, int coefficient_index) {
  vec4 packed_pairs = fetch_gaussian_texel(first_row, first_texel + 4 + coefficient_index / 8);
  int packed_pair = int(packed_pairs[(coefficient_index / 2) % 4]);
  int quantized = (coefficient_index % 2 == 0) ? packed_pair % 4096 : packed_pair / 4096;
  return float(quantized) / 2047.0 - 1.0;
}

/* This evaluates SH degrees 1 to 3, since degree 0 is already in the base color. */
vec3 evaluate_sh(int first_row, int first_texel, int basis_count, vec3 view_direction) {
  float x = view_direction.x;
  float y = view_direction.y;
  float z = view_direction.z;
  float xx = x * x;
  float yy = y * y;
  float zz = z * z;
  float basis[15];
  basis[0] = -0.48860251 * y;
  basis[1] = 0.48860251 * z;
  basis[2] = -0.48860251 * x;
  basis[3] = 1.09254843 * x * y;
  basis[4] = -1.09254843 * y * z;
  basis[5] = 0.31539157 * (3.0 * zz - 1.0);
  basis[6] = -1.09254843 * x * z;
  basis[7] = 0.54627422 * (xx - yy);
  basis[8] = -0.59004359 * y * (3.0 * xx - yy);
  basis[9] = 2.89061144 * x * y * z;
  basis[10] = -0.45704580 * y * (5.0 * zz - 1.0);
  basis[11] = 0.37317633 * z * (5.0 * zz - 3.0);
  basis[12] = -0.45704580 * x * (5.0 * zz - 1.0);
  basis[13] = 1.44530572 * z * (xx - yy);
  basis[14] = -0.59004359 * x * (xx - 3.0 * yy);
  vec3 radiance = vec3(0.0);
  for (int k = 0; k < basis_count; k++) {
    for (int channel = 0; channel < 3; channel++) {
      radiance[channel] += basis[k] * fetch_sh_coefficient(first_row, first_texel, 3 * k + channel);
    }
  }
  return radiance;
}

/* The quaternion has unit length and wxyz order. */
vec3 rotate_by_quaternion(vec4 quaternion, vec3 axis) {
  return axis + 2.0 * cross(quaternion.yzw, cross(quaternion.yzw, axis) + quaternion.x * axis);
}

void main() {
  /* A culled Gaussian keeps this position, which is beyond the far plane. */
  gl_Position = vec4(0.0, 0.0, 2.0, 1.0);
  int sorted_index = gl_InstanceID * GAUSSIANS_PER_INSTANCE + int(in_corner.z);
  if (sorted_index >= u_gaussian_count) {
    return;
  }
  int order_width = textureSize(u_sort_order, 0).x;
  vec4 order_entry = texelFetch(u_sort_order, ivec2(sorted_index % order_width, sorted_index / order_width), 0);
  int gaussian_index = int(order_entry.x);
  int object_index = int(order_entry.y);
  vec4 atlas_info = fetch_object_data(object_index, 7);
  int first_row = int(atlas_info.x);
  int first_texel = gaussian_index * int(atlas_info.y);
  int basis_count = int(atlas_info.z);

  vec4 tint = fetch_object_data(object_index, 11);
  float mark = 0.0;
  if (tint.w > 0.0) {
    int mark_width = textureSize(u_marks, 0).x;
    mark = texelFetch(u_marks, ivec2(gaussian_index % mark_width, gaussian_index / mark_width), 0).x;
  }
  if (mark == HIDDEN_MARK) {
    return;
  }

  mat4 model_view;
  for (int column = 0; column < 4; column++) {
    model_view[column] = fetch_object_data(object_index, column);
  }
  vec4 mean_and_opacity = fetch_gaussian_texel(first_row, first_texel);
  vec4 mean_view = model_view * vec4(mean_and_opacity.xyz, 1.0);
  vec4 mean_clip = u_projection * mean_view;
  if (mean_clip.w <= 0.0 || abs(mean_clip.z) > mean_clip.w) {
    return;
  }
  vec2 mean_ndc = mean_clip.xy / mean_clip.w;

  /* The 2D covariance is M M^T, where M = J W R S holds the three scaled axes in pixels (EWA splatting). */
  vec4 quaternion = fetch_gaussian_texel(first_row, first_texel + 1);
  vec3 scales = fetch_gaussian_texel(first_row, first_texel + 2).xyz;
  vec2 clamped_ndc = clamp(mean_ndc, vec2(-NDC_LIMIT), vec2(NDC_LIMIT));
  vec3 axes_x = vec3(0.0);
  vec3 axes_y = vec3(0.0);
  for (int k = 0; k < 3; k++) {
    vec3 axis = vec3(0.0);
    axis[k] = scales[k];
    vec4 axis_clip = u_projection * (model_view * vec4(rotate_by_quaternion(quaternion, axis), 0.0));
    vec2 axis_pixels = (axis_clip.xy - clamped_ndc * axis_clip.w) / mean_clip.w * u_viewport_size / 2.0;
    axes_x[k] = axis_pixels.x;
    axes_y[k] = axis_pixels.y;
  }
  float cov2d_xx = dot(axes_x, axes_x);
  float cov2d_xy = dot(axes_x, axes_y);
  float cov2d_yy = dot(axes_y, axes_y);

  /* The cross product gives the determinant with no cancellation for thin Gaussians. */
  vec3 minors = cross(axes_x, axes_y);
  float det_original = dot(minors, minors);
  float det_dilated = det_original + COV2D_DILATION * (cov2d_xx + cov2d_yy + COV2D_DILATION);

  /* An anti-aliased asset loses the opacity that the dilation would add. */
  float compensation = (atlas_info.w > 0.0) ? sqrt(det_original / det_dilated) : 1.0;
  float opacity = mean_and_opacity.w * compensation;
  if (!(opacity > MIN_ALPHA)) {
    return;
  }

  /* The quad follows the eigenvectors, and ends where alpha falls to MIN_ALPHA. */
  float anisotropy = cov2d_xx - cov2d_yy;
  float major_eigenvalue = COV2D_DILATION + (cov2d_xx + cov2d_yy) / 2.0 + length(vec2(anisotropy / 2.0, cov2d_xy));
  float minor_eigenvalue = det_dilated / major_eigenvalue;
  float angle = (abs(cov2d_xy) + abs(anisotropy) > 0.0) ? atan(2.0 * cov2d_xy, anisotropy) / 2.0 : 0.0;
  vec2 major_axis = sqrt(major_eigenvalue) * vec2(cos(angle), sin(angle));
  vec2 minor_axis = sqrt(minor_eigenvalue) * vec2(-sin(angle), cos(angle));
  vec2 offset_sigmas = in_corner.xy * sqrt(2.0 * log(opacity / MIN_ALPHA));
  vec2 offset_pixels = offset_sigmas.x * major_axis + offset_sigmas.y * minor_axis;
  gl_Position = vec4(mean_ndc + 2.0 * offset_pixels / u_viewport_size, 0.0, 1.0);

  /* Every ray of an orthographic view has the same direction. */
  vec3 ray_direction = (u_projection[3][3] == 0.0) ? normalize(mean_view.xyz) : vec3(0.0, 0.0, -1.0);
  vec3 view_direction = vec3(0.0);
  for (int k = 0; k < 3; k++) {
    view_direction += fetch_object_data(object_index, 4 + k).xyz * ray_direction[k];
  }
  vec4 color_and_sh_scale = fetch_gaussian_texel(first_row, first_texel + 3);
  vec3 radiance = color_and_sh_scale.w * evaluate_sh(first_row, first_texel, basis_count, view_direction);
  vec3 graded_color = vec3(0.0);
  for (int k = 0; k < 3; k++) {
    graded_color[k] = dot(fetch_object_data(object_index, 8 + k).xyz, color_and_sh_scale.xyz + radiance);
  }
  if (mark == TINTED_MARK) {
    graded_color = mix(graded_color, tint.xyz, TINT_WEIGHT);
  }

  v_offset_sigmas = offset_sigmas;
  v_splat_color = vec4(max(graded_color, vec3(0.0)), opacity);
  v_depth = 0.5 + 0.5 * mean_clip.z / mean_clip.w;
}
