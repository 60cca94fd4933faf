# The 80 COCO classes in YOLO's order, and the sparse category id that COCO itself gives each.
names: [
  person, bicycle, car, motorcycle, airplane, bus, train, truck, boat, traffic light,
  fire hydrant, stop sign, parking meter, bench, bird, cat, dog, horse, sheep, cow,
  elephant, bear, zebra, giraffe, backpack, umbrella, handbag, tie, suitcase, frisbee,
  skis, snowboard, sports ball, kite, baseball bat, baseball glove, skateboard, surfboard, tennis racket, bottle,
  wine glass, cup, fork, knife, spoon, bowl, banana, apple, sandwich, orange,
  broccoli, carrot, hot dog, pizza, donut, cake, chair, couch, potted plant, bed,
  dining table, toilet, tv, laptop, mouse, remote, keyboard, cell phone, microwave, oven,
  toaster, sink, refrigerator, book, clock, vase, scissors, teddy bear, hair drier, toothbrush,
]
category_ids: [
  1, 2, 3, 4, 5, 6, 7, 8, 9, 10,
  11, 13, 14, 15, 16, 17, 18, 19, 20, 21,
  22, 23, 24, 25, 27, 28, 31, 32, 33, 34,
  35, 36, 37, 38, 39, 40, 41, 42, 43, 44,
  46, 47, 48, 49, 50, 51, 52, 53, 54, 55,
  56, 57, 58, 59, 60, 61, 62, 63, 64, 65,
  67, 70, 72, 73, 74, 75, 76, 77, 78, 79,
  80, 81, 82, 84, 85, 86, 87, 88, 89, 90,
]
# COCO's supercategories, but for `person`, which is a class. Pascal VOC's and Darknet's spellings follow COCO's own.
supercategories:
  vehicle: [bicycle, car, motorcycle, airplane, bus, train, truck, boat, motorbike, aeroplane]
  outdoor: [traffic light, fire hydrant, stop sign, parking meter, bench]
  animal: [bird, cat, dog, horse, sheep, cow, elephant, bear, zebra, giraffe]
  accessory: [backpack, umbrella, handbag, tie, suitcase]
  sports: [
    frisbee, skis, snowboard, sports ball, kite, baseball bat, baseball glove, skateboard, surfboard, tennis racket,
  ]
  kitchen: [bottle, wine glass, cup, fork, knife, spoon, bowl]
  food: [banana, apple, sandwich, orange, broccoli, carrot, hot dog, pizza, donut, cake]
  furniture: [chair, couch, potted plant, bed, dining table, toilet, sofa, pottedplant, diningtable]
  electronic: [tv, laptop, mouse, remote, keyboard, cell phone, tvmonitor]
  appliance: [microwave, oven, toaster, sink, refrigerator]
  indoor: [book, clock, vase, scissors, teddy bear, hair drier, toothbrush]
