// Plays two of a sweep's renders side by side. Each frame is a picture of its own, so the two cannot drift apart.
import { api } from "../../scripts/api.js";
import { button, element, part } from "./elements.js";

const GONE = "These frames are gone, because ComfyUI has been restarted.";

export class Player {
  #video;
  #rows = [];
  #frame = 0;
  #timer = null;
  #hasChosen = false;

  constructor(video) {
    this.#video = video;
    this.sides = ["Left", "Right"].map((name) => this.#side(name));
    this.play = button("Play", () => this.#setPlaying(!this.#timer));
    this.slider = Object.assign(element("input"), { type: "range", max: video.frames - 1, value: 0, ariaLabel: "Frame" });
    this.slider.oninput = () => this.#seek(this.slider.valueAsNumber);
    this.position = element("output");
    const worst = button("Worst frame", () => this.#seek(this.#worstFrame()));
    const enlarge = button("Full screen", () => (document.fullscreenElement ? document.exitFullscreen() : this.element.requestFullscreen()));
    this.element = part(
      "player",
      part("sides", ...this.sides.map(({ choice, canvas, sound }) => element("div", choice, canvas, video.has_sound && sound))),
      part("controls", this.play, this.slider, this.position, worst, enlarge),
    );
  }

  // Until the user chooses, the right side follows the sweep.
  show({ rows, recommended }) {
    this.#rows = rows;
    const playable = [...rows.keys()].filter((number) => !rows[number].error);
    const suggested = [0, recommended?.row || playable.at(-1)];
    this.sides.forEach((side, index) => {
      const number = this.#hasChosen ? side.choice.value : suggested[index];
      side.choice.replaceChildren(...playable.map((each) => new Option(`${each}. ${rows[each].label}`, each)));
      side.choice.value = number;
      this.#load(side);
    });
    return this.element;
  }

  #side(name) {
    const { width, height } = this.#video;
    const side = {
      choice: Object.assign(element("select"), { ariaLabel: name }),
      canvas: Object.assign(element("canvas"), { width, height }),
      sound: Object.assign(element("audio"), { controls: true, preload: "none" }),
    };
    side.choice.onchange = () => {
      this.#hasChosen = true;
      this.#load(side);
    };
    side.sound.onplay = () => this.#setPlaying(true);
    return side;
  }

  #load(side) {
    if (side.row === side.choice.value) return;
    side.row = side.choice.value;
    side.pictures = [];
    if (this.#video.has_sound) side.sound.src = this.#url(`${side.row}.wav`);
    this.#draw();
  }

  #url(filename) {
    return api.apiURL(`/view?${new URLSearchParams({ filename, type: "temp", subfolder: this.#video.subfolder })}`);
  }

  #picture(side, frame) {
    const draw = () => this.#draw();
    side.pictures[frame] ??= Object.assign(new Image(), { src: this.#url(`${side.row}-${frame}.jpg`), onload: draw, onerror: draw });
    return side.pictures[frame];
  }

  // Both sides or neither. Returns whether it drew.
  #draw() {
    if (!this.sides.every((side) => side.pictures)) return false;
    const pictures = this.sides.map((side) => this.#picture(side, this.#frame));
    if (!pictures.every((picture) => picture.complete)) return false;
    if (!pictures.every((picture) => picture.naturalWidth)) {
      this.#setPlaying(false);
      this.position.value = GONE;
      return false;
    }
    this.sides.forEach(({ canvas }, index) => canvas.getContext("2d").drawImage(pictures[index], 0, 0));
    this.slider.value = this.#frame;
    this.position.value = `${this.#frame + 1} / ${this.#video.frames}`;
    return true;
  }

  #seek(frame) {
    this.#setPlaying(false);
    this.#frame = frame;
    this.#draw();
  }

  // Of the side that is further from the reference.
  #worstFrame() {
    const shown = this.sides.map((side) => this.#rows[side.row]).filter((row) => row.worst_frame !== null);
    return shown.sort((first, second) => first.worst_psnr - second.worst_psnr)[0]?.worst_frame ?? this.#frame;
  }

  #setPlaying(isPlaying) {
    clearInterval(this.#timer);
    this.#timer = isPlaying ? setInterval(() => this.#advance(), 1000 / this.#video.frame_rate) : null;
    this.play.textContent = isPlaying ? "Pause" : "Play";
    for (const side of this.sides) {
      if (!isPlaying) side.sound.pause();
      for (let frame = 0; isPlaying && frame < this.#video.frames; frame++) this.#picture(side, frame);
    }
  }

  // A sound that is playing sets the pace. Otherwise it waits for each frame.
  #advance() {
    if (!this.element.isConnected) return this.#setPlaying(false);
    const sound = this.sides.map((side) => side.sound).find((each) => !each.paused);
    const next = (sound ? Math.floor(sound.currentTime * this.#video.frame_rate) : this.#frame + 1) % this.#video.frames;
    if (!this.sides.every((side) => this.#picture(side, next).complete)) return;
    this.#frame = next;
    this.#draw();
  }
}
