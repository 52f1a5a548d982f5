// Views describe what they show with `h`, and `patch` changes only what differs, so focus and scrolling survive.
// Text only ever becomes a text node or an attribute's value. Nothing on the page parses HTML.

const SVG = "http://www.w3.org/2000/svg";
const drawn = new WeakMap();

/** `h("a.button.small", {href}, "text")`. The props may be left out, and so are children that are null or false. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const hasProps = children[0]?.constructor === Object;
  const { key, ...props } = hasProps ? children.shift() : {};
  props.class = [...classes, props.class].filter(Boolean).join(" ") || null;
  return new Part(tag || "div", key, props, children);
}

class Part {
  constructor(tag, key, props, children) {
    Object.assign(this, { tag, key, props, children });
  }
}

/** A child with no key is known by its place, which does not shift when an earlier one comes or goes. */
function* flatten(children, path = "") {
  for (const [index, child] of children.entries()) {
    if (Array.isArray(child)) yield* flatten(child, `${path}${index}.`);
    else if (child instanceof Part) yield [`${child.tag} ${path}${child.key == null ? index : `=${child.key}`}`, child];
    else if (child != null && child !== false && child !== "") yield [`${path}${index}`, String(child)];
  }
}

export function patch(parent, ...children) {
  const wanted = new Map(flatten(children));
  const kept = new Map();
  for (const node of [...parent.childNodes]) {
    const name = drawn.get(node)?.name;
    if (wanted.has(name)) kept.set(name, node);
    else node.remove();
  }
  let next = parent.firstChild;
  for (const [name, child] of wanted) {
    const node = kept.get(name) ?? create(child, parent);
    if (child instanceof Part) update(node, child);
    else if (node.data !== child) node.data = child;
    drawn.set(node, { name, props: child.props });
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function create(child, parent) {
  if (!(child instanceof Part)) return document.createTextNode(child);
  const isSvg = child.tag === "svg" || parent.namespaceURI === SVG;
  return isSvg ? document.createElementNS(SVG, child.tag) : document.createElement(child.tag);
}

function update(element, { tag, props, children }) {
  const before = drawn.get(element)?.props ?? {};
  if (!tag.includes("-")) patch(element, children); // A custom element fills itself.
  for (const name of Object.keys({ ...before, ...props })) {
    if (props[name] !== before[name]) set(element, name, props[name]);
  }
}

function set(element, name, value) {
  if (name === "style") {
    for (const [property, each] of Object.entries(value ?? {})) element.style.setProperty(property, each);
  } else if (name === "value") {
    if (element !== document.activeElement) element.value = value ?? "";
  } else if (name.startsWith("on") || name === "figure") {
    element[name] = value;
  } else if (value == null || value === false) {
    element.removeAttribute(name);
  } else {
    element.setAttribute(name, value === true ? "" : value);
  }
}
