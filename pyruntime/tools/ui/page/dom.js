// Makes and updates elements. Text only ever becomes a text node or an attribute's value.

const present = (children) => children.flat(Infinity).filter(Boolean);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value) setAttribute(element, name, value);
  }
  element.append(...present(children));
  return element;
}

function setAttribute(element, name, value) {
  if (name === "style") element.style.cssText = value; // the policy forbids the attribute
  else element.setAttribute(name, value);
}

/** `kind` is a tag and its classes, as "p.quiet". Children and attributes that are falsy are left out. */
export function html(kind, ...children) {
  const [tag, ...classes] = kind.split(".");
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  const allClasses = present([classes, attributes.class]).join(" ");
  return fill(document.createElement(tag), { ...attributes, class: allClasses }, children);
}

export function svg(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** Changes only what differs, so that focus, selection and scrolling outlast an update. */
export function patch(parent, ...children) {
  const wanted = present(children).map((one) => (one instanceof Node ? one : new Text(one)));
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
  const shown = [...parent.childNodes];
  wanted.forEach((fresh, index) => {
    const old = shown[index];
    if (!old) parent.append(fresh);
    else if (old.nodeName !== fresh.nodeName) old.replaceWith(fresh);
    else if (!old.isEqualNode(fresh)) patchNode(old, fresh);
  });
}

function patchNode(old, fresh) {
  if (old instanceof Text) {
    old.data = fresh.data;
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) setAttribute(old, name, value);
  }
  patch(old, ...fresh.childNodes);
}

export const byId = (id) => document.getElementById(id);
