# A detector with targets of your own. Without `inputs`, gradcli would make some up.
model: fasterrcnn_mobilenet_v3_large_320_fpn
args: {num_classes: 3}
inputs:
  images:
    - 3x128x128:0..1
  targets:
    - boxes: {values: [[10, 10, 60, 80], [50, 40, 120, 110]]}
      labels: {values: [1, 2], dtype: int64}
