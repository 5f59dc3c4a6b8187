// Three maps of the same cells, which zoom together: their labels, a feature's values, and its effect.
const FADED = "#ececec";
const MAP_PIXELS = 900;
const byId = (id) => document.getElementById(id);

// As ImageData holds it: alpha, blue, green, red.
function pixelOf(hex) {
  const [red, green, blue] = [1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16));
  return ((255 << 24) | (blue << 16) | (green << 8) | red) >>> 0;
}

function swatch(colour, words) {
  return element("span", {}, element("i", { style: `background: ${colour}` }), words);
}

class Maps {
  static async load(packed) {
    const [x, y, section, ...labels] = await Promise.all([
      unpack(packed.x),
      unpack(packed.y),
      ...[packed.section, ...packed.labels].map(unpackColumn),
    ]);
    return new Maps({ ...packed, x, y, section, labels });
  }

  constructor(cells) {
    this.cells = cells;
    this.panels = ["labels", "measured", "effect"].map((name) => byId(`map-${name}`));
    const sections = byId("section-choice");
    fillChoice(sections, "all", cells.section.levels);
    sections.value = cells.first_section;
    sections.parentNode.hidden = cells.section.levels.length < 2;
    fillChoice(
      byId("label-choice"),
      null,
      cells.labels.map((each) => each.header),
    );
    sections.onchange = byId("zoom-reset").onclick = () => this.reset();
    byId("type-choice").onchange = byId("label-choice").onchange = byId("flag-choice").onchange = () => this.draw();
    byId("zoom-in").onclick = () => this.zoom(2);
    byId("zoom-out").onclick = () => this.zoom(0.5);
    for (const panel of this.panels) this.listen(panel.querySelector("canvas"));
    this.reset();
  }

  // `drivers` names, by cell type, what the feature follows there.
  show(feature, type, drivers) {
    Object.assign(this, { feature, drivers });
    fillChoice(byId("type-choice"), "all", feature.types.levels);
    byId("type-choice").value = feature.types.levels.indexOf(type);
    this.draw();
  }

  reset() {
    const { x, y, section, spacing } = this.cells;
    const chosen = +byId("section-choice").value;
    this.visible = rowsWhere(x.length, (cell) => chosen < 0 || section.codes[cell] === chosen);
    const ends = (values) =>
      [Math.min, Math.max].map((extreme) =>
        this.visible.reduce((end, cell) => extreme(end, values[cell]), values[this.visible[0]]),
      );
    const [[left, right], [bottom, top]] = [ends(x), ends(y)];
    const [width, height] = [(right - left) * 1.04 + 2 * spacing, (top - bottom) * 1.14 + 2 * spacing];
    this.height = Math.round(MAP_PIXELS * Math.min(Math.max(height / width, 0.5), 1.25));
    const scale = Math.min(MAP_PIXELS / width, this.height / height);
    this.view = { x: (left + right) / 2, y: (bottom + top) / 2, scale };
    this.draw();
  }

  zoom(factor, [x, y] = [this.view.x, this.view.y]) {
    const { view } = this;
    // Beyond this, one cell would fill the map.
    if (factor > 1 && view.scale * this.cells.spacing > MAP_PIXELS / 10) return;
    this.view = { x: x + (view.x - x) / factor, y: y + (view.y - y) / factor, scale: view.scale * factor };
    this.draw();
  }

  listen(canvas) {
    const perPixel = () => MAP_PIXELS / canvas.clientWidth / this.view.scale;
    const place = (event) => [
      this.view.x + (event.offsetX - canvas.clientWidth / 2) * perPixel(),
      this.view.y - (event.offsetY - canvas.clientHeight / 2) * perPixel(),
    ];
    canvas.ondblclick = (event) => this.zoom(2, place(event));
    canvas.onwheel = (event) => {
      if (!event.ctrlKey && !event.metaKey) return;
      event.preventDefault();
      this.zoom(event.deltaY < 0 ? 1.25 : 0.8, place(event));
    };
    canvas.onpointermove = (event) => {
      if (!event.buttons) return this.point(place(event));
      this.view.x -= event.movementX * perPixel();
      this.view.y += event.movementY * perPixel();
      this.draw();
    };
  }

  point([atX, atY]) {
    const { x, y, section, labels, spacing } = this.cells;
    const distance = (cell) => (x[cell] - atX) ** 2 + (y[cell] - atY) ** 2;
    const cell = this.visible.reduce((best, other) => (distance(other) < distance(best) ? other : best));
    const known = [...(section.levels.length > 1 ? [section] : []), ...labels];
    const words = known.map(({ header, levels, codes }) => `${header}: ${levels[codes[cell]] ?? "none"}`);
    byId("pointed").textContent = distance(cell) < spacing ** 2 ? words.join(" · ") : "";
  }

  draw() {
    if (!this.feature) return;
    const { name, types, measured, effect, flagged, unit } = this.feature;
    const type = +byId("type-choice").value;
    const chosen = (cell) => type < 0 || types.codes[cell] === type;
    const within = type < 0 ? "" : ` in ${types.levels[type]}`;
    this.drawLabels(type < 0 ? null : [types.levels[type], this.drivers[types.levels[type]]]);
    this.panels[1].hidden = !measured;
    if (measured)
      this.drawValues(this.panels[1], `${name}${within}: measured`, measured, this.cells.amounts, unit, chosen);
    const { checked, parentNode } = byId("flag-choice");
    parentNode.hidden = !flagged.includes(1);
    const codes = flagged.map((flag, cell) => (flag && checked ? this.cells.effects.length + 1 : effect.codes[cell]));
    this.drawValues(
      this.panels[2],
      `${name}${within}: spatial effect`,
      { ...effect, codes },
      this.cells.effects,
      `change in ${unit}`,
      chosen,
    );
  }

  drawLabels(picked) {
    const choice = +byId("label-choice").value;
    const { header, levels, codes, colours } = this.cells.labels[choice];
    const pair = choice === 0 && picked?.filter((name) => levels.includes(name));
    const shades = levels.map((name, at) =>
      pair?.length ? (this.cells.pair_colours[pair.indexOf(name)] ?? FADED) : colours[at],
    );
    const role = (name) => (pair?.length && name === picked[1] && name !== picked[0] ? " (the driver)" : "");
    const key = levels.flatMap((name, at) => (shades[at] === FADED ? [] : [swatch(shades[at], name + role(name))]));
    this.paint(this.panels[0], header, key, [...shades, FADED], codes, (cell) => shades[codes[cell]] !== FADED);
  }

  drawValues(panel, title, { codes, limits }, ramp, unit, chosen) {
    const bar = element("div", { className: "bar", style: `background: linear-gradient(to right, ${ramp})` });
    const ends = [asText(limits[0]), unit, asText(limits[1])].map((text) => element("span", {}, text));
    const { apart } = this.cells;
    const occurs = (code) => this.visible.some((cell) => codes[cell] === code && chosen(cell));
    const others = apart.flatMap(([words, colour], at) => (occurs(ramp.length + at) ? [swatch(colour, words)] : []));
    const key = [bar, element("div", { className: "ends" }, ...ends), ...others];
    this.paint(panel, title, key, [...ramp, ...apart.map(([, colour]) => colour)], codes, chosen);
  }

  // Cells that are not `chosen` are small and pale, so that the others stand out.
  paint(panel, title, key, colours, codes, chosen) {
    panel.querySelector("h4").textContent = title;
    panel.querySelector(".key").replaceChildren(...key);
    const canvas = Object.assign(panel.querySelector("canvas"), { width: MAP_PIXELS, height: this.height });
    const context = canvas.getContext("2d");
    const image = context.createImageData(MAP_PIXELS, this.height);
    const pixels = new Uint32Array(image.data.buffer).fill(pixelOf("#ffffff"));
    const [values, faded] = [colours.map(pixelOf), pixelOf(FADED)];
    const radius = Math.max(0.5 * this.cells.spacing * this.view.scale, 1.2);
    const front = this.visible.filter(chosen);
    // A sparse type has room for larger dots.
    const larger = Math.max(radius, Math.min(radius * Math.sqrt(this.visible.length / front.length / 2), 5));
    for (const cell of this.visible) if (!chosen(cell)) this.disc(pixels, cell, 0.7 * radius, faded);
    // Cells are stored by type. Taking them in strides keeps the last type from covering the others.
    for (let start = 0; start < 16; start++)
      for (let at = start; at < front.length; at += 16) this.disc(pixels, front[at], larger, values[codes[front[at]]]);
    context.putImageData(image, 0, 0);
    context.font = "24px system-ui, sans-serif";
    this.scaleBar(context);
    if (byId("section-choice").value < 0) this.nameSections(context);
  }

  disc(pixels, cell, radius, value) {
    const across = MAP_PIXELS / 2 + (this.cells.x[cell] - this.view.x) * this.view.scale;
    const down = this.height / 2 - (this.cells.y[cell] - this.view.y) * this.view.scale;
    for (let row = Math.max(Math.ceil(down - radius), 0); row <= down + radius && row < this.height; row++) {
      const half = Math.sqrt(radius ** 2 - (row - down) ** 2);
      const [first, last] = [Math.max(Math.round(across - half), 0), Math.min(Math.round(across + half), MAP_PIXELS)];
      for (let column = first; column < last; column++) pixels[row * MAP_PIXELS + column] = value;
    }
  }

  nameSections(context) {
    const { x, y, scale } = this.view;
    context.textAlign = "center";
    for (const [name, across, up] of this.cells.captions)
      context.fillText(name, MAP_PIXELS / 2 + (across - x) * scale, this.height / 2 - (up - y) * scale);
  }

  scaleBar(context) {
    const most = MAP_PIXELS / 4 / this.view.scale;
    const power = 10 ** Math.floor(Math.log10(most));
    const length = [5, 2, 1].find((step) => step * power <= most) * power;
    const [words, width] = [`${asText(length)} ${this.cells.unit}`, length * this.view.scale];
    context.fillStyle = "#ffffff";
    context.fillRect(0, this.height - 32, width + context.measureText(words).width + 34, 32);
    context.fillStyle = "#000000";
    context.fillRect(12, this.height - 19, width, 5);
    context.fillText(words, width + 22, this.height - 8);
  }
}
