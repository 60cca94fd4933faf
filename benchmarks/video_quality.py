"""The size of saved video, and its PSNR against the source, beside upstream's. Nothing is drawn."""

from pathlib import Path

import av
import cv2
import numpy as np

from . import workloads
from .harness import DETECT_COMMAND, TESTDATA, build_parser, run_command


def compute_psnr(source: Path, saved: Path) -> float:
    with av.open(str(source)) as a, av.open(str(saved)) as b:
        clips = ((frame.to_ndarray(format="bgr24") for frame in clip.decode(video=0)) for clip in (a, b))
        return float(np.mean([cv2.PSNR(x, y) for x, y in zip(*clips, strict=True)]))


def main() -> None:
    arguments = build_parser(__doc__).parse_args()
    programs = {"lookonce": DETECT_COMMAND, "upstream": [arguments.peer_python, Path(arguments.upstream, "detect.py")]}
    for source in (workloads.create_video(1920, 1080, 300), TESTDATA / "videos/cars_432p_audio.mp4"):
        print(source.name)
        for name, program in programs.items():
            directory = workloads.create_temp_directory()
            run_command(
                [
                    *program,
                    "--weights",
                    arguments.weights,
                    "--source",
                    source,
                    "--conf",
                    1,
                    "--imgsz",
                    64,
                    "--project",
                    directory,
                ]
            )
            saved = directory / "exp" / source.name
            print(f"  {name}: {saved.stat().st_size / 1e6:.1f} MB, {compute_psnr(source, saved):.1f} dB")


if __name__ == "__main__":
    main()
