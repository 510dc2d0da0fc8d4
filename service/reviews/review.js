"use strict";

document.addEventListener("keydown", event => {
  // A key that is held down must not decide the next case unseen.
  if (event.repeat && !event.key.startsWith("Arrow") && event.key !== "Backspace") {
    if (event.key === "Enter" || !event.target.matches("input")) event.preventDefault();
    return;
  }
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key === "Escape") event.target.blur();
  if (event.target.matches("input")) return;
  const key = event.key.toLowerCase();
  if (key === "c") {
    event.preventDefault();
    document.querySelector("#pose circle, .value")?.focus();
  }
  [...document.querySelectorAll("[data-key]")].find(button => button.dataset.key === key)?.click();
});

document.querySelector("#map-file")?.addEventListener("change", event => {
  const reader = new FileReader(), field = event.target.form.elements.map;
  field.value = "";
  reader.onload = () => { field.value = reader.result; };
  if (event.target.files.length) reader.readAsDataURL(event.target.files[0]);
});

const pose = document.querySelector("#pose");
const joints = [...document.querySelectorAll("#pose circle")];
const placeOf = joint => [joint.cx.baseVal.value, joint.cy.baseVal.value];

function drawLimbs() {
  for (const limb of pose.querySelectorAll("line")) {
    const ends = [joints[limb.dataset.from], joints[limb.dataset.to]];
    limb.style.display = ends.every(joint => joint.matches("[data-predicted], .moved")) ? "" : "none";
    const [x1, y1, x2, y2] = ends.flatMap(placeOf);
    for (const [name, value] of Object.entries({x1, y1, x2, y2})) limb.setAttribute(name, value);
  }
}

joints.forEach((joint, at) => {
  const fields = [0, 1].map(axis => document.querySelector(`[name="value-${at}-${axis}"]`));
  const start = placeOf(joint);

  // The fields are the truth, and the picture follows them.
  function follow() {
    const typed = fields.map(field => parseFloat(field.value));
    ["cx", "cy"].forEach((name, axis) => joint.setAttribute(name, isFinite(typed[axis]) ? typed[axis] : start[axis]));
    joint.classList.toggle("moved", typed.some(isFinite));
    drawLimbs();
  }

  function move(...place) {
    if (fields[0].disabled) return;
    fields.forEach((field, axis) => { field.value = place[axis].toFixed(1); });
    follow();
  }

  for (const element of [joint, ...fields]) {
    for (const [type, on] of [["focus", true], ["blur", false]]) {
      element.addEventListener(type, () => {
        joint.classList.toggle("current", on);
        fields[0].closest("tr").classList.toggle("odd", on);
      });
    }
    element.addEventListener("input", follow);
  }
  joint.addEventListener("pointerdown", event => joint.setPointerCapture(event.pointerId));
  joint.addEventListener("pointermove", event => {
    if (!joint.hasPointerCapture(event.pointerId)) return;
    const point = new DOMPoint(event.clientX, event.clientY).matrixTransform(pose.getScreenCTM().inverse());
    move(point.x, point.y);
  });
  joint.addEventListener("keydown", event => {
    const way = {ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1]}[event.key];
    const step = pose.viewBox.baseVal.width / (event.shiftKey ? 25 : 150);
    if (way) {
      event.preventDefault();
      move(...placeOf(joint).map((value, axis) => value + way[axis] * step));
    } else if (event.key === "Enter" && !event.repeat) {
      document.querySelector("button[value=correct]")?.click();
    }
  });
  follow();
});
