// The one copy of VMA's implementation.
#define VK_NO_PROTOTYPES
#define VMA_IMPLEMENTATION
#define VMA_STATS_STRING_ENABLED 0
#include <vma/vk_mem_alloc.h>
