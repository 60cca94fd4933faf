"""An MJPEG camera on loopback."""

import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler

import cv2

from tests.helpers import ONE_SQUARE


def make_mjpeg_handler(frame_rate=30, image=ONE_SQUARE):
    """A handler class. Set its `state` to up, stalled or down while it is being read."""

    class Camera(BaseHTTPRequestHandler):
        state = "up"
        authorization = None

        def do_GET(self):
            if Camera.state == "down":
                return self.send_error(503)
            if Camera.authorization not in (None, self.headers["Authorization"]):
                self.send_response(401)
                self.send_header("WWW-Authenticate", 'Basic realm="camera"')
                return self.end_headers()
            self.send_response(200)
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
            self.end_headers()
            data, deadline = cv2.imencode(".jpg", image)[1].tobytes(), time.monotonic()
            part = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%b\r\n" % (len(data), data)
            with suppress(OSError):
                while Camera.state == "up":
                    self.wfile.write(part)
                    deadline += 1 / frame_rate
                    time.sleep(max(deadline - time.monotonic(), 0))
                if Camera.state == "stalled":
                    self.rfile.read(1)  # block until the client disconnects

    return Camera
