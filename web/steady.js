// Redraws a page without disturbing the hand that is on it: no control is rebuilt, and the one in use does not move.
import { handlers, listen } from "./dom.js";

const CONTROLS = "button, input, select, summary, label";
const USERS_OWN = ["open", "value", "checked", "selected"];
const TOO_LATE_MS = 700; // a click this soon after a control went was meant for it
const NEAR_PX = 8;

const identity = (node) => `${node.nodeName} ${node.dataset?.key ?? node.getAttribute?.("class") ?? ""}`;

function patchAttributes(old, fresh) {
  const names = new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()]);
  for (const name of names) {
    if (USERS_OWN.includes(name) || old.getAttribute(name) === fresh.getAttribute(name)) continue;
    if (fresh.hasAttribute(name)) old.setAttribute(name, fresh.getAttribute(name));
    else old.removeAttribute(name);
  }
}

function patchValue(old, wanted) {
  const property = old.type === "checkbox" ? "checked" : "value";
  const isTypedIn = old.type === "number" && old === document.activeElement;
  if (!isTypedIn && (old[property] !== wanted[property] || old.validity.badInput)) old[property] = wanted[property];
}

function patch(old, fresh, keepsValues) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  const wanted = { value: fresh.value, checked: fresh.checked }; // before a list loses its options
  patchAttributes(old, fresh);
  listen(old, handlers.get(fresh));
  if (!old.hasAttribute("data-own-text")) patchChildren(old, [...fresh.childNodes], keepsValues);
  if (old.matches("input, select") && !keepsValues) patchValue(old, wanted);
}

function patchChildren(parent, children, keepsValues) {
  const unused = [...parent.childNodes];
  const wanted = children.map((fresh) => {
    const index = unused.findIndex((old) => identity(old) === identity(fresh));
    if (index < 0) return fresh;
    const [old] = unused.splice(index, 1);
    patch(old, fresh, keepsValues);
    return old;
  });
  for (const node of unused) node.remove();
  wanted.forEach((node, index) => {
    if (parent.childNodes[index] !== node) parent.insertBefore(node, parent.childNodes[index] ?? null);
  });
}

function scrollerOf(element) {
  const scrolls = (one) => one.scrollHeight > one.clientHeight && /auto|scroll/.test(getComputedStyle(one).overflowY);
  return !element || scrolls(element) ? element : scrollerOf(element.parentElement);
}

export class Steady {
  #root;
  #shift = 0; // what scrolling could not make up for
  #pointer = { x: 0, y: 0 };
  #lost = null; // where and when the control under the pointer went
  #clicked = null;

  constructor(root) {
    this.#root = root;
    root.addEventListener("pointermove", ({ x, y }) => (this.#pointer = { x, y }));
    root.addEventListener("click", (event) => this.#screen(event), { capture: true });
    for (const type of ["pointerleave", "wheel"]) root.addEventListener(type, () => this.#shiftBy(-this.#shift), { passive: true });
  }

  // With `keepsValues`, each box keeps what the user put in it, as while that is being saved.
  draw(children, keepsValues) {
    const pointedAt = this.#root.querySelector(`:is(${CONTROLS}):hover`);
    const held = pointedAt ?? this.#root.querySelector("input:focus-visible, select:focus-visible");
    const top = held?.getBoundingClientRect().top;
    patchChildren(this.#root, children.flat().filter(Boolean), keepsValues);
    if (held?.isConnected) this.#putBack(held, top);
    else if (pointedAt) this.#lost = { ...this.#pointer, time: performance.now() };
    else if (!this.#root.matches(":hover")) this.#shiftBy(-this.#shift);
  }

  #putBack(control, top) {
    const drift = () => control.getBoundingClientRect().top - top;
    if (Math.abs(drift()) < 0.5) return;
    this.#shiftBy(-this.#shift);
    scrollerOf(control)?.scrollBy({ top: drift(), behavior: "instant" });
    this.#shiftBy(-drift());
  }

  #shiftBy(pixels) {
    this.#shift += pixels;
    this.#root.style.setProperty("--vb-shift", `${this.#shift}px`);
  }

  // The second half of a double click presses no button, and nothing that has taken another control's place.
  #screen(event) {
    const control = event.target.closest("label") ?? event.target.closest(CONTROLS);
    if (!control || !event.detail) return;
    const isRepeat = event.detail > 1 && (control !== this.#clicked || control.matches("button"));
    const lost = this.#lost;
    const isLate = lost && event.timeStamp - lost.time < TOO_LATE_MS && Math.hypot(event.x - lost.x, event.y - lost.y) < NEAR_PX;
    this.#clicked = control;
    if (isRepeat || isLate) {
      event.preventDefault();
      event.stopPropagation();
    }
  }
}
