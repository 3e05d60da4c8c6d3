# RS-FeatFuseNet: YOLOv8 with PFEM in the neck's last three blocks, and ESHA before the coarsest
# head. Open it with rsfast.integrations.ultralytics.YOLO, as rs-featfusenet.yaml for the paper's
# size, or as rs-featfusenet-s.yaml and so on for the larger ones.

nc: 20 # the data's classes replace this

box_loss: focal-ciou # or ciou, giou, diou, siou, wiou-v2, wiou-v3
gamma: 0.5
focus: hard # or easy

scales: # factors for depth and width, and a cap on the unscaled width
  n: [0.33, 0.25, 1024]
  s: [0.33, 0.5, 1024]
  m: [0.67, 0.75, 768]
  l: [1.0, 1.0, 512]
  x: [1.0, 1.25, 512]

# A row is: its input, its repeats, the layer, its arguments.
backbone:
  - [-1, 1, Conv, [64, 3, 2]]
  - [-1, 1, Conv, [128, 3, 2]]
  - [-1, 3, C2f, [128, true]]
  - [-1, 1, Conv, [256, 3, 2]]
  - [-1, 6, C2f, [256, true]] # 4: stride 8
  - [-1, 1, Conv, [512, 3, 2]]
  - [-1, 6, C2f, [512, true]] # 6: stride 16
  - [-1, 1, Conv, [1024, 3, 2]]
  - [-1, 3, C2f, [1024, true]]
  - [-1, 1, SPPF, [1024, 5]] # 9: stride 32

head:
  # From coarse to fine
  - [-1, 1, nn.Upsample, [null, 2, nearest]]
  - [[-1, 6], 1, Concat, [1]]
  - [-1, 3, C2f, [512]] # 12
  - [-1, 1, nn.Upsample, [null, 2, nearest]]
  - [[-1, 4], 1, Concat, [1]]
  - [-1, 3, C2fPFEM, [256]] # 15

  # From fine to coarse
  - [-1, 1, Conv, [256, 3, 2]]
  - [[-1, 12], 1, Concat, [1]]
  - [-1, 3, C2fPFEM, [512]] # 18
  - [-1, 1, Conv, [512, 3, 2]]
  - [[-1, 9], 1, Concat, [1]]
  - [-1, 3, C2fPFEM, [1024]]
  - [-1, 1, ESHA, [{ residual: true }]] # 22

  - [[15, 18, 22], 1, Detect, [nc]]
