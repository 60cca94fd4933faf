# Paths start from this file's folder. Set some images aside as `val` before you trust a score.
train: images
val: images
nc: 3
names:
  0: red
  1: green
  2: blue
