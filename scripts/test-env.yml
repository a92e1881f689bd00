# A Vulkan device in software, with validation, for scripts/test.
channels: [conda-forge, nodefaults]
dependencies:
  - libvulkan-loader =1.4
  - mesa-lavapipe =26.2
  - vulkan-validation-layers =1.4.341
