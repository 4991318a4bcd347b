"""The kernels' arithmetic in torch ops, for machines where no kernel can be built."""
