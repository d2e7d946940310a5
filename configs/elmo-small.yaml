# The small published size, with the original's recipe.
preset: elmo-original
model:
  width: 128
  cell_width: 1024
  num_highways: 1
