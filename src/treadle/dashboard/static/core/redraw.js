// Lets any module have the page drawn again, without importing the module that draws it.

let drawPage = () => {};

export function drawWith(draw) {
  drawPage = draw;
}

export function redraw() {
  drawPage();
}
