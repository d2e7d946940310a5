# The medium published size, with the original's recipe.
preset: elmo-original
model:
  width: 256
  cell_width: 2048
  num_highways: 1
