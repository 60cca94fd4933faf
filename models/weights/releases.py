"""The official weights of each family, and their download URLs."""

import re

GITHUB_RELEASE_URL = "https://github.com/{}/releases/download/{}"
DARKNET_CFG_URL = "https://raw.githubusercontent.com/AlexeyAB/darknet/master/cfg"
ULTRALYTICS_NAMES = (
    r"yolo(v8|11|26)[nsmlx](-seg|-pose|-obb|-cls)?",
    r"yolo26[nsmlx]-(objv1-150|objv1-seg|distill)",
    r"yolo12[nsmlx]|yolov10[nsmblx]|yolov9[tsmce]|yolov9[ce]-seg",
    r"yolov8[nsmlx]-oiv7|yolov8x-pose-p6|yolo11n-grayscale",
    r"yolov5[nsmlx]6?u|yolov3(-spp|-tiny)?u|rtdetr-[lx]",
)
# File name patterns, each with the URL of its directory. The sources are each project's download code or README.
RELEASE_URLS = {
    r"yolov5[nsmlx](6|-seg|-cls)?\.pt": GITHUB_RELEASE_URL.format("ultralytics/yolov5", "v7.0"),
    rf"({'|'.join(ULTRALYTICS_NAMES)})\.pt": GITHUB_RELEASE_URL.format("ultralytics/assets", "v8.4.0"),
    r"yolov7(x|-tiny|-[wed]6|-e6e)?\.pt": GITHUB_RELEASE_URL.format("WongKinYiu/yolov7", "v0.1"),
    r"(yolov9-[smce]|yolov9-[tsmce]-converted|gelan-[smce])\.pt": GITHUB_RELEASE_URL.format(
        "WongKinYiu/yolov9", "v0.1"
    ),
    r"yolov12[nsmlx]\.pt": GITHUB_RELEASE_URL.format("sunsmarterjie/yolov12", "turbo"),
    r"yolox_(nano|tiny|[smlx]|darknet)\.onnx": GITHUB_RELEASE_URL.format("Megvii-BaseDetection/YOLOX", "0.1.1rc0"),
    r"yolov4\.weights": GITHUB_RELEASE_URL.format("AlexeyAB/darknet", "darknet_yolo_v3_optimal"),
    r"yolov4-tiny\.weights": GITHUB_RELEASE_URL.format("AlexeyAB/darknet", "darknet_yolo_v4_pre"),
    r"yolov3(-spp|-tiny)?\.weights": "https://pjreddie.com/media/files",
}


def find_release_url(filename: str) -> str | None:
    """Return the URL of the directory that has the official weights `filename`, or None for any other name."""
    return next((url for pattern, url in RELEASE_URLS.items() if re.fullmatch(pattern, filename)), None)
