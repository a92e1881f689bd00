// The activations. Include elements.glsl first.

// As `Epilogue` in core/prologue.hpp.
const uint GELU = 1, GELU_TANH = 2, SILU = 3, RELU = 4;

// erfc is formula 7.1.26 of Abramowitz and Stegun, good to 1.5e-7.
vec4 gelu(vec4 x) {
  const vec4 z = abs(x) * 0.70710678, t = 1 / (1 + 0.3275911 * z);
  const vec4 series =
      t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
  const vec4 tail = 0.5 * series * exp(-z * z);
  return x * mix(1 - tail, tail, lessThan(x, vec4(0)));
}

vec4 sigmoid(vec4 x) {
  const vec4 decay = exp(-abs(x));
  return mix(vec4(1), decay, lessThan(x, vec4(0))) / (1 + decay);
}

vec4 activate(uint epilogue, vec4 x) {
  if (epilogue == GELU) return gelu(x);
  if (epilogue == GELU_TANH) return x * sigmoid(1.5957691216 * x * (1 + 0.044715 * x * x));
  if (epilogue == SILU) return x * sigmoid(x);
  // On the bits: compilers turn a comparison of floats into max(x, 0), which drops a NaN.
  const bvec4 negative = lessThanEqual(floatBitsToInt(x), ivec4(MINUS_INFINITY_BITS));
  return epilogue == RELU ? mix(x, vec4(0), negative) : x;
}
