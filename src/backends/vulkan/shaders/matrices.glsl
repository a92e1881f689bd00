// Cooperative matrices of the operand type that the build names, in the shape that the device offers.
#extension GL_EXT_shader_explicit_arithmetic_types_int16 : require
#extension GL_EXT_shader_explicit_arithmetic_types_int8 : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require

#if defined(OPERAND_F16)
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#define Operand float16_t
#define Product float
const uint STAGED = F16;
Operand rounded_operand(float value) { return Operand(value); }
#elif defined(OPERAND_BF16)
#extension GL_EXT_bfloat16 : require
#define Operand bfloat16_t
#define Product float
const uint STAGED = BF16;
Operand rounded_operand(float value) {
  return uintBitsToBFloat16EXT(uint16_t((floatBitsToUint(value) + 0x8000u) >> 16));
}
#else
#define Operand int8_t
#define Product int
const uint STAGED = INT8;
#endif

layout(constant_id = 12) const uint MATRIX_M = 16;
layout(constant_id = 13) const uint MATRIX_N = 16;
layout(constant_id = 14) const uint MATRIX_K = 16;
layout(constant_id = 15) const uint SUBGROUP = 32;

#define Left coopmat<Operand, gl_ScopeSubgroup, MATRIX_M, MATRIX_K, gl_MatrixUseA>
#define Right coopmat<Operand, gl_ScopeSubgroup, MATRIX_K, MATRIX_N, gl_MatrixUseB>
#define Products coopmat<Product, gl_ScopeSubgroup, MATRIX_M, MATRIX_N, gl_MatrixUseAccumulator>
#define Floats coopmat<float, gl_ScopeSubgroup, MATRIX_M, MATRIX_N, gl_MatrixUseAccumulator>
#define BY_ROWS gl_CooperativeMatrixLayoutRowMajor
#define BY_COLUMNS gl_CooperativeMatrixLayoutColumnMajor

const uint QUADS_PER_MATRIX_K = MATRIX_K * BITS(STAGED) / 128;

// A lane's share of a matrix is unspecified, so a factor per row or column is loaded as a whole
// matrix, with a stride of 0.
#define LOAD_ROW_FACTORS(matrix, array, at) coopMatLoad(matrix, array, at, 0, BY_COLUMNS)
#define LOAD_COLUMN_FACTORS(matrix, array, at) coopMatLoad(matrix, array, at, 0, BY_ROWS)
