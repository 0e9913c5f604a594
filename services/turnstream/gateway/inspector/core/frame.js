// The whole page is drawn by one function, at most once a frame. Whatever changes asks for that with `redraw`.

const TICK_MS = 1_000;

let draw;
let frame = 0;

/** A tab out of sight gets no frames. Since drawing is what reads from the gateway, such a tab reads nothing. */
export function redraw() {
  frame ||= requestAnimationFrame(() => {
    frame = 0;
    draw();
  });
}

export function drawWith(drawPage) {
  draw = drawPage;
  setInterval(redraw, TICK_MS);
  redraw();
}
