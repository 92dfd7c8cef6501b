// What the pack adds to its nodes. None of it is saved into a workflow or sent with a prompt.
import { h } from "./dom.js";

function attach(node, name, element, options) {
  const widget = node.addDOMWidget(name, "vram-broker", element, { serialize: false, ...options });
  widget.serialize = false;
}

function showResults(node, placeholder) {
  const box = h("div", { class: "vb-result", "data-placeholder": placeholder, tabindex: 0 });
  attach(node, "result", box, { getMinHeight: () => 90 });
  const onExecuted = node.onExecuted;
  node.onExecuted = function (output, ...rest) {
    box.replaceChildren(
      ...(output?.text ?? []).map((text) => h("p", {}, text)),
      ...(output?.warnings ?? []).map((text) => h("p", { class: "vb-note" }, text)),
    );
    return onExecuted?.call(this, output, ...rest);
  };
}

// `server` and `model` stay text, so that a shared workflow keeps its names. This list only writes into them.
function suggestModels(node, store) {
  const title = () => h("option", { value: "" }, "Pick a server and model…");
  const select = h("select", { class: "vb-suggest", "aria-label": "Pick a server and model" }, title());
  let shown = "";

  async function fill() {
    const { servers } = await store.call("models").catch(() => ({ servers: [] }));
    const option = (server, model, label) => h("option", { value: JSON.stringify({ server, model }) }, label);
    const group = ({ name, models }) =>
      h(
        "optgroup",
        { label: name },
        option(name, "auto", "any vision model"),
        models.filter((model) => model.vision !== false).map((model) => option(name, model.name, model.loaded ? `${model.name} (loaded)` : model.name)),
      );
    if (JSON.stringify(servers) === shown) return;
    shown = JSON.stringify(servers);
    select.replaceChildren(title(), option("auto", "auto", "auto"), ...servers.map(group));
  }

  select.addEventListener("pointerenter", fill);
  select.addEventListener("focus", fill);
  select.addEventListener("change", () => {
    for (const [name, value] of Object.entries(JSON.parse(select.value || "{}"))) {
      const widget = node.widgets.find((widget) => widget.name === name);
      widget.value = value;
      widget.callback?.(value);
    }
    select.value = "";
    node.setDirtyCanvas(true, true);
  });
  attach(node, "suggestions", select, { margin: 10, getMinHeight: () => 44, getMaxHeight: () => 44 });
}

export function decorateCaptionNode(node, store) {
  suggestModels(node, store);
  showResults(node, "The caption appears here.");
}

export function decorateFreeNode(node) {
  showResults(node, "The report appears here.");
}
