/* The constants of both splat stages. Their values are those of the backend's rasterizers. */

#define MIN_ALPHA (1.0 / 255.0)
#define MAX_ALPHA 0.999
#define COV2D_DILATION 0.3
#define NDC_LIMIT 1.3
