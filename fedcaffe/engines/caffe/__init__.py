"""What is written on the pycaffe interface, which real Caffe and the stand-in both have."""
