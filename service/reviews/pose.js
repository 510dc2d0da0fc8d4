"use strict";

const pose = document.querySelector("#pose");
const joints = [...document.querySelectorAll("#pose circle")];
const placeOf = joint => [joint.cx.baseVal.value, joint.cy.baseVal.value];

const whole = pose.getAttribute("viewBox").split(" ").map(Number), size = pose.dataset.size.split(" ").map(Number);
let view = [...whole], current = null;
// A joint stays where it can be seen: in the image, and in the part that is shown.
const inside = (value, axis) => Math.min(Math.max(value, 0, view[axis]), size[axis], view[axis] + view[axis + 2]);
const read = field => parseFloat(field.value.replaceAll(/,(?=\d{3})/g, "").replace(",", "."));

function zoom(factor) {
  const scale = Math.min(1, Math.max(1 / 16, factor * view[2] / whole[2]));
  const centre = current ? placeOf(current) : [0, 1].map(axis => view[axis] + view[axis + 2] / 2);
  const sides = [whole[2] * scale, whole[3] * scale];
  const corner = [0, 1].map(axis => Math.min(Math.max(centre[axis] - sides[axis] / 2, whole[axis]), whole[axis] + whole[axis + 2] - sides[axis]));
  view = [...corner, ...sides];
  pose.setAttribute("viewBox", view.join(" "));
  pose.style.setProperty("--unit", `${view[2] / 100}px`);
}
zoom(1);
for (const button of document.querySelectorAll("[data-zoom]")) button.addEventListener("click", () => zoom(button.dataset.zoom));
document.querySelector("#names").addEventListener("change", event => pose.classList.toggle("named", event.target.checked));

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
    const typed = fields.map(read);
    ["cx", "cy"].forEach((name, axis) => joint.setAttribute(name, isFinite(typed[axis]) ? typed[axis] : start[axis]));
    ["x", "y"].forEach((name, axis) => joint.nextElementSibling.setAttribute(name, placeOf(joint)[axis]));
    joint.classList.toggle("moved", typed.some(isFinite));
    drawLimbs();
  }

  // With no place, the joint goes back to where it started.
  function move(...place) {
    if (fields[0].disabled) return;
    fields.forEach((field, axis) => { field.value = place.length ? inside(place[axis], axis).toFixed(1) : ""; });
    fields[0].dispatchEvent(new Event("input", {bubbles: true}));
  }
  document.querySelector("#reset")?.addEventListener("click", () => move());

  for (const element of [joint, ...fields]) {
    for (const [type, on] of [["focus", true], ["blur", false]]) {
      element.addEventListener(type, () => {
        joint.classList.toggle("current", on);
        if (on) current = joint;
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
    const step = view[2] / (event.shiftKey ? 25 : 150);
    if (way) {
      event.preventDefault();
      move(...placeOf(joint).map((value, axis) => value + way[axis] * step));
    } else if (event.key === "Delete" || event.key === "Backspace") {
      move();
    } else if (event.key === "Enter" && !event.repeat) {
      document.querySelector("button[value=correct]")?.click();
    }
  });
  follow();
});
