# The maintained fork of MMSegmentation alone, on current torch and numpy.
# The Makefile then puts onedl-mmengine in the place of the mmengine that mmcv brings.
channels: [conda-forge]
dependencies:
  - python=3.11
  - pytorch=2.10.*=cpu*
  - torchvision
  - mmcv=2.2.0=cpu*
  - numpy=2.*
  - scipy
  - pip
