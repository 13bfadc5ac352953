# Detectron2 alone, on current torch and numpy.
channels: [conda-forge]
dependencies:
  - python=3.12
  - pytorch=2.10.*=cpu*
  - torchvision
  - detectron2=0.6=cpu*
  - numpy=2.*
  - shapely
  - setuptools<81
  - pip
  - pip:
      - opencv-python-headless  # for RandomRotation
