// A panel's image: the latest frame, or for files the one that the slider selects.
import { formatSeconds, joinParts } from "./dom.js";

export class FrameView {
  caption = null; // {source, text} of the selected frame, or null while the latest is shown
  #panel;
  #slider;
  #onChange;
  #latestImage = null;
  #selectedIndex = null; // in the server's history
  #isLoading = false;

  constructor(panel, onChange) {
    this.#panel = panel;
    this.#onChange = onChange;
    this.#slider = panel.querySelector(".seek input");
    this.#slider.oninput = () => {
      this.#selectedIndex = this.#slider.value === this.#slider.max ? null : this.#slider.valueAsNumber;
      this.#loadSelection();
    };
  }

  setHistory(length, isConnected) {
    this.#slider.parentElement.hidden = length < 2;
    this.#slider.disabled = !isConnected;
    this.#slider.max = length - 1;
    this.#slider.value = this.#selectedIndex ?? length - 1;
  }

  async setLatestImage(blob) {
    this.#latestImage = blob;
    if (this.#selectedIndex === null) await this.#paintImage(blob, null);
  }

  // One request at a time, so that dragging the slider queues no decoding.
  async #loadSelection() {
    if (this.#isLoading) return;
    this.#isLoading = true;
    const index = this.#selectedIndex;
    try {
      if (index === null) {
        this.caption = null;
        if (this.#latestImage) await this.#paintImage(this.#latestImage, null);
      } else {
        const response = await fetch(`frames/${index}`);
        if (!response.ok) throw new Error(await response.text());
        const frame = JSON.parse(response.headers.get("X-Frame"));
        await this.#paintImage(await response.blob(), index);
        const position = frame.time === null ? [] : [`Frame ${frame.index + 1}`, formatSeconds(frame.time)];
        this.caption = { source: frame.source, text: joinParts(position) };
      }
    } catch (error) {
      this.caption = { source: this.caption?.source, text: `The frame cannot be loaded: ${error.message}` };
    }
    this.#isLoading = false;
    this.#onChange();
    if (index !== this.#selectedIndex) this.#loadSelection();
  }

  async #paintImage(blob, index) {
    const bitmap = await createImageBitmap(blob);
    const canvas = this.#panel.querySelector("canvas");
    if (index !== null || this.#selectedIndex === null) {
      if (canvas.width !== bitmap.width || canvas.height !== bitmap.height) {
        [canvas.width, canvas.height] = [bitmap.width, bitmap.height];
        this.#panel.style.setProperty("--aspect", bitmap.width / bitmap.height);
      }
      canvas.getContext("2d").drawImage(bitmap, 0, 0);
    }
    bitmap.close();
  }
}
