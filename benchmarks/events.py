"""What tracks, events, a webhook and a viewer cost in frame rate, and how far the page is behind a camera."""

import itertools
import re
import statistics
import time
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler

import av
import cv2

from . import workloads
from .browser import start_chromium
from .harness import DETECT_COMMAND, build_parser
from .observers import start_server, start_viewer, start_webhook_receiver, wait_for_page_url
from .soak import start_process

FRAME_RATE, COUNTER_BITS, COUNTER_BIT_PIXELS = 30, 7, 16
MJPEG_PART_TEMPLATE = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%b\r\n"
# At every refresh of the screen: the time, and the number in the frame's bottom left corner
READ_COUNTER_SCRIPT = """async ([seconds, bits, side]) => {
  const canvas = document.querySelector("canvas"), samples = [];
  for (const end = Date.now() + 1000 * seconds; Date.now() < end; await new Promise(requestAnimationFrame)) {
    const row = canvas.getContext("2d").getImageData(0, canvas.height - side / 2, bits * side, 1).data;
    const values = Array.from({ length: bits }, (_, bit) => (row[4 * side * (bit + 0.5)] > 128) << bit);
    samples.push([Date.now() / 1000, values.reduce((a, b) => a + b)]);
  }
  return samples;
}"""


def start_camera() -> tuple[str, list[tuple[float, int]]]:
    """720p MJPEG of a busy road, and when it sent each numbered frame."""
    jpegs, sent = [], []
    with av.open(str(workloads.create_video(1280, 720, 1 << COUNTER_BITS))) as clip:
        for number, frame in enumerate(clip.decode(video=0)):
            image = frame.to_ndarray(format="bgr24")
            for bit in range(COUNTER_BITS):
                image[-COUNTER_BIT_PIXELS:, bit * COUNTER_BIT_PIXELS : (bit + 1) * COUNTER_BIT_PIXELS] = 255 * (
                    number >> bit & 1
                )
            jpegs.append(cv2.imencode(".jpg", image)[1].tobytes())

    class Camera(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.send_response(200)
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
            self.end_headers()
            deadline = time.time()
            with suppress(OSError):
                for number, data in itertools.cycle(enumerate(jpegs)):
                    sent.append((time.time(), number))
                    self.wfile.write(MJPEG_PART_TEMPLATE % (len(data), data))
                    deadline += 1 / FRAME_RATE
                    time.sleep(max(deadline - time.time(), 0))

    return start_server(Camera), sent


def measure_frame_rate(command: list[object]) -> float:
    log = workloads.create_temp_directory() / "log"
    with ExitStack() as stack:
        process = start_process(stack, command, log)
        if "--web" in command:
            start_viewer(wait_for_page_url(log, process))
        if process.wait():
            raise SystemExit(log.read_text()[-2000:])
    return float(re.findall(r"([\d.]+) a second", log.read_text())[0])


def measure_page_latencies(command: list[object], sent: list[tuple[float, int]], seconds: float) -> list[float]:
    """The age of the frame on the screen, at each of its refreshes."""
    log = workloads.create_temp_directory() / "log"
    with ExitStack() as stack:
        driver = stack.enter_context(start_chromium())
        driver.get(wait_for_page_url(log, start_process(stack, command, log)))
        driver.find_element("css selector", 'canvas[width="1280"]')
        time.sleep(2)
        samples = driver.execute_script(
            f"return ({READ_COUNTER_SCRIPT})(arguments[0])", [seconds, COUNTER_BITS, COUNTER_BIT_PIXELS]
        )
    return [now - max(send_time for send_time, x in sent if x == number and send_time < now) for now, number in samples]


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--seconds", type=float, default=15)
    arguments = parser.parse_args()
    url, sent = start_camera()
    base_command: list[object] = [*DETECT_COMMAND, "--weights", arguments.weights, "--device", "cpu", "--hide-window"]
    feature_flags = [
        "--track",
        "--save-events",
        "--webhook",
        start_webhook_receiver()[0],
        "--web",
        0,
        "--max-disk",
        "50M",
    ]

    # Four cameras keep the model busy, so that every cost shows. A road keeps an event open all the time.
    (streams_file := workloads.create_temp_directory() / "four.streams").write_text(
        "\n".join(f"{url}/{n}" for n in range(4))
    )
    common = [*base_command, "--source", streams_file, "--duration", arguments.seconds]
    scenes: dict[str, list[object]] = {
        "always in an event, against recording all": [],
        "never in an event, against saving nothing": ["--classes", "giraffe", "--nosave"],
    }
    for title, flags in scenes.items():
        rates = [
            [measure_frame_rate(common + flags + extra_flags) for extra_flags in ([], feature_flags)]
            for _ in range(arguments.rounds)
        ]
        baseline_rate, full_rate = map(statistics.median, zip(*rates, strict=True))
        print(
            f"{title}: {full_rate:.1f} frames a second against {baseline_rate:.1f}, a cost of "
            f"{1 - full_rate / baseline_rate:.0%}",
            flush=True,
        )

    delays = measure_page_latencies([*base_command, "--source", f"{url}/gate", *feature_flags], sent, arguments.seconds)
    median, p95 = (statistics.quantiles(delays, n=20)[index] * 1e3 for index in (9, 18))
    print(f"the page is behind one camera by: median {median:.0f} ms, 95th percentile {p95:.0f} ms")


if __name__ == "__main__":
    main()
