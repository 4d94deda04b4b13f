const PAN_STEP = 0.1; // of the visible part of an image, for each press of an arrow key
const PAN_DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

function clampFraction(value) {
  return Math.min(Math.max(value, 0), 1);
}

for (const figure of document.querySelectorAll(".comparison")) {
  const slider = figure.querySelector(".slider");
  const dividerInput = figure.querySelector(".divider-input");
  const zoomInput = figure.querySelector(".zoom-input");
  const origin = { x: 0.5, y: 0.5 }; // the fixed point of the zoom, as a fraction of the image

  function updateStyle() {
    slider.style.setProperty("--divider-position", `${dividerInput.value}%`);
    slider.style.setProperty("--zoom", zoomInput.value);
    slider.style.setProperty("--zoom-origin", `${100 * origin.x}% ${100 * origin.y}%`);
    slider.classList.toggle("zoomed", zoomInput.valueAsNumber > 1);
  }

  // The offsets are fractions of the visible part. The result is false if there is nothing to pan.
  function panView(offsetX, offsetY) {
    const hiddenExtent = zoomInput.valueAsNumber - 1;
    if (hiddenExtent === 0) return false;
    origin.x = clampFraction(origin.x + offsetX / hiddenExtent);
    origin.y = clampFraction(origin.y + offsetY / hiddenExtent);
    updateStyle();
    return true;
  }

  figure.addEventListener("input", updateStyle);
  slider.addEventListener("keydown", (event) => {
    const direction = PAN_DIRECTIONS[event.key];
    if (direction && panView(PAN_STEP * direction[0], PAN_STEP * direction[1])) event.preventDefault();
  });
  slider.addEventListener("pointermove", (event) => {
    if (event.buttons) panView(-event.movementX / slider.clientWidth, -event.movementY / slider.clientHeight);
  });
  updateStyle(); // A browser restores the inputs' values after a reload.
}
