/* narrowbit's C interface: low-precision attention and linear layers on DLPack tensors.
 *
 * Every function returns a status and never throws; after a failure nb_error_message() has the
 * reason. Zero-initialise each struct and set `size` to its sizeof: a zero or NULL field means the
 * default, and later versions only append fields. Formats, recipes and other choices are named by
 * strings. The last axis of every tensor must have stride 1; scales, biases, lengths, sinks and
 * LSEs must be contiguous. All functions may be called from any thread. */
#ifndef NARROWBIT_NARROWBIT_H
#define NARROWBIT_NARROWBIT_H

#include <dlpack/dlpack.h>
#include <stddef.h>
#include <stdint.h>

#define NB_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

typedef enum nb_status {
  NB_OK = 0,
  NB_INVALID_VALUE = 1, /* a malformed argument */
  NB_INVALID_TYPE = 2,  /* a tensor of the wrong element type */
  NB_UNSUPPORTED = 3,   /* a valid call that no kernel takes */
  NB_OUT_OF_MEMORY = 4,
  NB_DEVICE_ERROR = 5,
  NB_INTERNAL_ERROR = 6
} nb_status;

NB_API const char* nb_version(void);

/* The calling thread's latest failure. Valid until that thread's next call. */
NB_API const char* nb_error_message(void);

/* Receives warnings, such as a damaged tuning table. NULL restores the default: standard error. */
NB_API void nb_set_warning_handler(void (*handler)(const char* message, void* user), void* user);

/* Puts a tuning table in force from memory, over the shipped ones and under the user's. `name`, if
 * not NULL, is what nb_call_info gives as the source. */
NB_API nb_status nb_load_tuning_table(const char* json, size_t bytes, const char* name);

/* What ran. The strings are valid until the calling thread's next call. */
typedef struct nb_call_info {
  const char* problem; /* as the `narrowbit` program reads it */
  const char* backend;
  const char* kernel;
  const char* config;
  const char* source; /* "cost model", or the tuning table that chose */
} nb_call_info;

/* Where and how a call runs. A NULL context means all defaults and no workspace. */
typedef struct nb_context {
  size_t size;
  const char* backend; /* cuda, cudnn, cublaslt, vulkan or cpu; NULL takes the best */
  void* stream;        /* a cudaStream_t, or an nb_vulkan_stream */
  void* workspace;     /* on the tensors' device, 256-byte aligned; may hold anything */
  size_t workspace_bytes;
  int32_t threads;    /* for the CPU back end; 0 takes OpenMP's default */
  nb_call_info* info; /* filled in if not NULL */
} nb_context;

/* A float or quantized tensor, seen as rows (all leading axes) by columns (the last). Wherever a format
 * is named, the name may carry its group size, a 16-bit type for its scales and offsets, and its
 * `hadamard`, as in "uint4_group:64+bf16+h128". */
typedef struct nb_matrix {
  size_t size;
  const DLTensor* data;
  const DLTensor* scales; /* NULL for floats */
  const char* format;     /* NULL for floats */
  int32_t group_size;     /* of the three integer *_group formats: 32, 64 or 128 (the default) */
  const char* layout;     /* NULL or "plain", or what nb_packed_storage named */
  int64_t rows;           /* rows and columns are read only when quantized */
  int64_t columns;
  /* 32, 64, 128 or 256, and a divisor of `columns`: each run of that many elements is multiplied by the
   * orthonormal Hadamard matrix before rounding. The matrix still stands for the values before that turn. */
  int64_t hadamard;
  /* Each is NULL unless nb_format_parts names it. */
  const DLTensor* offsets;      /* of the scales' type and shape, in any layout */
  const DLTensor* tensor_scale; /* f32 [1, 1]; a weight joined from several may have [rows, 1] */
} nb_matrix;

/* The parts that a format has beside its data and scales. */
typedef struct nb_parts {
  int32_t offsets;      /* uint4_group: a value is code * scale + offset */
  int32_t tensor_scale; /* nvfp4: a value is code * scale * tensor_scale */
} nb_parts;
NB_API nb_status nb_format_parts(const char* format, nb_parts* parts);

/* The tensors to allocate for a quantized matrix. */
typedef struct nb_storage {
  const char* layout; /* a static string */
  DLDataType data_type;
  int64_t data_shape[2];
  DLDataType scales_type;
  int64_t scales_shape[2];
} nb_storage;

/* Both read only `matrix`'s format, group_size, hadamard, rows and columns. */
NB_API nb_status nb_plain_storage(const nb_matrix* matrix, nb_storage* storage);
NB_API nb_status nb_packed_storage(const nb_matrix* matrix, const char* backend, nb_storage* storage);

/* Checks types and shapes against the format, and reads no element. */
NB_API nb_status nb_validate_matrix(const nb_matrix* matrix);

/* Copies a quantized matrix, exactly, from one layout to another. Both are in host memory. */
NB_API nb_status nb_repack(const nb_matrix* from, const nb_matrix* to, const nb_context* context);

/* Writes the values that the codes stand for. Both are in host memory, and `from` is plain. */
NB_API nb_status nb_dequantize(const nb_matrix* from, const DLTensor* out, const nb_context* context);

/* How a model's linear layer runs unless its user chooses. The strings are static. */
typedef struct nb_layer_defaults {
  const char* weight_format;
  const char* input_format; /* NULL leaves the input as floats */
  const char* accumulate;
  int64_t weight_only_rows; /* an input of at most this many rows is better left as floats */
} nb_layer_defaults;

/* For inputs of `input`'s type and device, whose data is not read. A NULL `weight_format` is chosen
 * too, and is best turned by nb_default_hadamard. A turned weight may have other defaults: name it whole. */
NB_API nb_status nb_default_layer(const DLTensor* input, const char* weight_format, const nb_context* context,
                                  nb_layer_defaults* defaults);

/* The `hadamard` for a weight with this many columns; 0 if no size divides them. */
NB_API int32_t nb_default_hadamard(int64_t columns);

typedef struct nb_quantize_args {
  size_t size;
  const DLTensor* input;
  const nb_matrix* out;
  const float* amax_limit; /* caps the magnitude that a scale is taken from */
  const char* scale_rule;  /* MX formats: floor, even or ceil */
  const DLTensor* scales;  /* given scales, in place of measured ones */
} nb_quantize_args;

/* What a model does to each row x of `input` before a linear layer: either activation(x) * multiplier, or
 * (norm(x) * weight + bias) * (1 + scale) + shift, with every part optional. It is computed in f32 and
 * rounded to x's type, then quantized if `out` has a format. */
typedef struct nb_transform_args {
  size_t size;
  const DLTensor* input;
  const nb_matrix* out;       /* floats have input's type */
  const char* activation;     /* gelu, gelu_tanh, silu or relu */
  const DLTensor* multiplier; /* of input's type and shape */
  const char* norm;           /* layer or rms */
  const float* epsilon;       /* 1e-6 by default */
  const DLTensor* weight;     /* [columns] */
  const DLTensor* bias;
  const DLTensor* scale; /* [entries, columns]: each row serves an equal run of input's rows */
  const DLTensor* shift;
} nb_transform_args;

/* out = epilogue(input @ weight^T + bias) + residual. With `up` it is gated, and has no residual:
 * out = epilogue(input @ weight^T + bias) * (input @ up^T + up_bias).
 * With a turned weight, a float input is turned first, and a quantized one must have the same `hadamard`.
 * A float input may first become (norm(input) * norm_weight + norm_bias) * (1 + norm_scale), as in
 * nb_transform. A branch, such as a LoRA's, adds (input @ branch_down^T) @ branch_up^T before the bias. It is
 * as accurate as an 8-bit product of the input, and takes an epilogue or a residual but not both. */
typedef struct nb_linear_args {
  size_t size;
  const nb_matrix* input;
  const nb_matrix* weight;
  const DLTensor* out;
  const DLTensor* bias;
  const DLTensor* residual;    /* of out's type and shape; may be out itself */
  const char* input_format;    /* quantizes a float input first */
  const char* epilogue;        /* gelu, gelu_tanh, silu or relu */
  const char* accumulate;      /* precise (the default) or fast */
  const nb_matrix* up;         /* of weight's shape, format and layout */
  const DLTensor* up_bias;     /* of bias's type; both or neither */
  const DLTensor* branch_down; /* [rank, K] floats */
  const DLTensor* branch_up;   /* [N, rank] floats; with `up` [2N, rank], up's rows last */
  const char* norm;            /* layer or rms */
  const float* epsilon;        /* 1e-6 by default */
  const DLTensor* norm_weight; /* [K], as is norm_bias */
  const DLTensor* norm_bias;
  const DLTensor* norm_scale; /* [entries, K]: each row serves an equal run of input's rows */
  const DLTensor* branch_low; /* [M, rank]: input @ branch_down^T, in place of branch_down */
} nb_linear_args;

/* A layer of E experts, of outer width H and inner width I. Each token's result is the weighted sum of
 * activation(x @ gate_up[e]^T + gate_up_bias[e]) @ down[e]^T + down_bias[e] over the experts that `indices`
 * names, added in a fixed order. An index outside 0..E-1 adds nothing. */
typedef struct nb_experts_args {
  size_t size;
  const DLTensor* input;        /* [tokens, H] */
  const nb_matrix* gate_up;     /* quantized [E * 2I, H], each expert's gate first; [E * I, H] if ungated */
  const nb_matrix* down;        /* quantized [E * H, I] */
  const DLTensor* indices;      /* int32 or int64 [tokens, top] */
  const DLTensor* weights;      /* [tokens, top] */
  const DLTensor* out;          /* of input's type and shape */
  const DLTensor* gate_up_bias; /* [E, 2I], or [E, I] */
  const DLTensor* down_bias;    /* [E, H] */
  /* silu (the default), gelu, gelu_tanh or relu of the gate, times up; any of those after "ungated_", or
   * ungated_relu2; or clamped, which is gate * sigmoid(1.702 gate) * (up + 1) */
  const char* activation;
  const float* limit;       /* first caps the gate, and up's magnitude; 7 for clamped, else none */
  const char* input_format; /* quantizes the input of each product first */
} nb_experts_args;

/* What is done to queries or keys before attention: RMSNorm, then RoPE. Either is optional. */
typedef struct nb_rotation {
  size_t size;
  const DLTensor* norm_weight; /* [dim] normalizes each head, [heads * dim] each token */
  const float* epsilon;        /* 1e-6 by default */
  const DLTensor* cos;         /* broadcasts to [batch, tokens, dim], as does sin */
  const DLTensor* sin;
  const char* pairing; /* interleaved (the default) turns channel 2i with 2i + 1, halves i with i + dim / 2 */
} nb_rotation;

/* Both tensors are [batch, heads, tokens, dim], of one type. */
typedef struct nb_rotate_args {
  size_t size;
  const DLTensor* input;
  const DLTensor* out;
  const nb_rotation* rotation;
} nb_rotate_args;

/* Each block of queries sees the blocks of keys that either list names; the second list is optional. Counts
 * are int32 [batch, heads, blocks of queries], and indices have one more axis. Both broadcast over batch and
 * heads. Repeated indices, and those outside the keys, add nothing. */
typedef struct nb_block_mask {
  size_t size;
  int64_t query_block; /* the tokens of a block */
  int64_t key_block;
  const DLTensor* counts[2];
  const DLTensor* indices[2];
} nb_block_mask;

/* Tensors are [batch, heads, tokens, dim]. Under the `auto` recipe no head's relative L2 error passes 6%: it
 * takes int8 for long calls on Hopper, measures each head's error there, and else is exact. */
typedef struct nb_attention_args {
  size_t size;
  const DLTensor* query;
  const DLTensor* key;
  const DLTensor* value;
  const DLTensor* out;
  const DLTensor* lse;        /* f32 [batch, heads, queries], written if not NULL */
  const DLTensor* mask;       /* boolean or additive; any strides; broadcasts to the scores */
  const DLTensor* kv_lengths; /* int32 [batch], clamped to 0..keys */
  const DLTensor* sinks;      /* f32 [heads] */
  const float* scale;         /* 1 / sqrt(dim) by default */
  const float* softcap;
  const int64_t* window;    /* {left, right}, both ends included; -1 leaves a side open */
  const char* recipe;       /* exact (the default), int8, fp8, mxfp8 or auto */
  const char* causal_align; /* top_left (the default) or bottom_right */
  int32_t is_causal;
  int32_t enable_gqa;
  const nb_rotation* query_rotation;
  const nb_rotation* key_rotation;
  /* Packed texts lie end to end in tensors whose batch is 1, between these int32 [texts + 1] bounds. Packed
   * queries need packed or paged keys. The longest lengths only guide the choice of a kernel. */
  const DLTensor* cu_seqlens_q;
  const DLTensor* cu_seqlens_k;
  int64_t max_seqlen_q;
  int64_t max_seqlen_k;
  /* With this int32 [batch, most pages] table and kv_lengths, key and value are caches of [pages, heads,
   * page size, dim], in query's type or in e4m3. A page holds a multiple of 16 tokens. */
  const DLTensor* block_table;
  const DLTensor* key_scales; /* for e4m3: f32 that broadcasts to [pages, heads, page size]; 1 by default */
  const DLTensor* value_scales;
  const nb_block_mask* block_mask;
  /* The relative L2 error, below 1, that approximating the keys that matter least may add to each head. */
  const float* sparse_error;
  /* With block_table: [batch, heads, queries, dim], written into the caches first, as by nb_append. They
   * become the last of each entry's kv_lengths keys, and key_rotation applies to them alone. A token whose
   * place is outside the table or the cache is skipped. No other key that is read may lie in that place.
   * An e4m3 cache then needs both scales, at their full size, and they are written too. */
  const DLTensor* new_key;
  const DLTensor* new_value;
} nb_attention_args;

/* Writes new keys and values, [batch, heads, tokens, dim], into caches as nb_attention_args has them. */
typedef struct nb_append_args {
  size_t size;
  const DLTensor* key;
  const DLTensor* value;
  const DLTensor* key_cache;
  const DLTensor* value_cache;
  const DLTensor* slots; /* int32 or int64 [batch, tokens]: page * page size + place; others are skipped */
  const DLTensor* key_scales; /* written for e4m3 caches: f32 [pages, heads, page size] */
  const DLTensor* value_scales;
  const nb_rotation* key_rotation;
  const DLTensor* query; /* optional: rotated into query_out in the same pass */
  const DLTensor* query_out;
  const nb_rotation* query_rotation;
} nb_append_args;

/* Joins attention over disjoint sets of keys. */
typedef struct nb_merge_args {
  size_t size;
  const DLTensor* outputs; /* `parts` tensors [batch, heads, queries, dim] */
  const DLTensor* lses;    /* `parts` tensors, f32 [batch, heads, queries] */
  int32_t parts;
  const DLTensor* out;
  const DLTensor* lse;
} nb_merge_args;

/* Each operation has a query for the workspace that it needs, which validates the call, selects its
 * kernel and touches no tensor, so data pointers may be NULL. Neither allocates on a device nor
 * synchronises, except where the vulkan back end is given CPU tensors to copy. An output must not
 * overlap another tensor or the workspace. */
NB_API nb_status nb_quantize_workspace(const nb_quantize_args* args, const nb_context* context,
                                       size_t* bytes);
NB_API nb_status nb_quantize(const nb_quantize_args* args, const nb_context* context);
NB_API nb_status nb_linear_workspace(const nb_linear_args* args, const nb_context* context, size_t* bytes);
NB_API nb_status nb_linear(const nb_linear_args* args, const nb_context* context);
NB_API nb_status nb_experts_workspace(const nb_experts_args* args, const nb_context* context, size_t* bytes);
NB_API nb_status nb_experts(const nb_experts_args* args, const nb_context* context);
NB_API nb_status nb_attention_workspace(const nb_attention_args* args, const nb_context* context,
                                        size_t* bytes);
NB_API nb_status nb_attention(const nb_attention_args* args, const nb_context* context);
NB_API nb_status nb_append_workspace(const nb_append_args* args, const nb_context* context, size_t* bytes);
NB_API nb_status nb_append(const nb_append_args* args, const nb_context* context);
NB_API nb_status nb_merge_workspace(const nb_merge_args* args, const nb_context* context, size_t* bytes);
NB_API nb_status nb_merge(const nb_merge_args* args, const nb_context* context);
NB_API nb_status nb_transform_workspace(const nb_transform_args* args, const nb_context* context,
                                        size_t* bytes);
NB_API nb_status nb_transform(const nb_transform_args* args, const nb_context* context);
NB_API nb_status nb_rotate_workspace(const nb_rotate_args* args, const nb_context* context, size_t* bytes);
NB_API nb_status nb_rotate(const nb_rotate_args* args, const nb_context* context);

#ifdef __cplusplus
}
#endif
#endif /* NARROWBIT_NARROWBIT_H */
