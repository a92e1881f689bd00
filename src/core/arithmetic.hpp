// Integer helpers shared by host and device code.
#pragma once

#ifdef __CUDACC__
#define NB_HOST_DEVICE __host__ __device__
// For a template that calls a function of its caller's, which may be for the host or the device alone.
#define NB_CALLS_BACK _Pragma("nv_exec_check_disable")
#else
#define NB_HOST_DEVICE
#define NB_CALLS_BACK
#endif

namespace nb {

template <class T, class U>
NB_HOST_DEVICE constexpr T ceil_div(T value, U step) {
  return static_cast<T>((value + step - 1) / step);
}

template <class T, class U>
NB_HOST_DEVICE constexpr T round_up(T value, U step) {
  return static_cast<T>(ceil_div(value, step) * step);
}

}  // namespace nb
