/* Quantizes a weight to INT8 and multiplies by it on the CPU, in C. */
#define _POSIX_C_SOURCE 200112L /* NOLINT(bugprone-reserved-identifier): for posix_memalign */
#include <narrowbit/narrowbit.h>
#include <stdio.h>
#include <stdlib.h>

enum { M = 2, N = 4, K = 64 };

static void check(nb_status status) {
  if (status == NB_OK) return;
  fprintf(stderr, "%s\n", nb_error_message());
  exit(1);
}

static DLTensor matrix(void* data, DLDataType type, int64_t* shape) {
  return (DLTensor){.data = data, .device = {kDLCPU, 0}, .ndim = 2, .dtype = type, .shape = shape};
}

static void reserve(nb_context* context, size_t bytes) {
  if (bytes <= context->workspace_bytes) return;
  free(context->workspace);
  if (posix_memalign(&context->workspace, 256, bytes) != 0) exit(1);
  context->workspace_bytes = bytes;
}

int main(void) {
  float x[M * K], w[N * K], y[M * N], scales[N];
  int8_t codes[N * K];
  for (int i = 0; i < M * K; ++i) x[i] = 1;
  for (int i = 0; i < N * K; ++i) w[i] = (float)(i % N) / 2;

  const DLDataType f32 = {kDLFloat, 32, 1};
  const DLTensor x_tensor = matrix(x, f32, (int64_t[]){M, K});
  const DLTensor w_tensor = matrix(w, f32, (int64_t[]){N, K});
  const DLTensor y_tensor = matrix(y, f32, (int64_t[]){M, N});
  const nb_matrix input = {.size = sizeof input, .data = &x_tensor};

  /* The library says which tensors a format needs. */
  nb_matrix weight = {.size = sizeof weight, .format = "int8_row", .rows = N, .columns = K};
  nb_storage storage;
  check(nb_plain_storage(&weight, &storage));
  const DLTensor codes_tensor = matrix(codes, storage.data_type, storage.data_shape);
  const DLTensor scales_tensor = matrix(scales, storage.scales_type, storage.scales_shape);
  weight.data = &codes_tensor;
  weight.scales = &scales_tensor;

  nb_call_info info;
  nb_context context = {.size = sizeof context, .info = &info};
  size_t bytes = 0;

  const nb_quantize_args quantize = {.size = sizeof quantize, .input = &w_tensor, .out = &weight};
  check(nb_quantize_workspace(&quantize, &context, &bytes));
  reserve(&context, bytes);
  check(nb_quantize(&quantize, &context));

  const nb_linear_args linear = {.size = sizeof linear, .input = &input, .weight = &weight, .out = &y_tensor};
  check(nb_linear_workspace(&linear, &context, &bytes));
  reserve(&context, bytes);
  check(nb_linear(&linear, &context));

  printf("%s %s: y = %.0f\n", info.backend, info.kernel, y[0]); /* 48 */
  free(context.workspace);
  return 0;
}
