// "/" goes to the page's filter, and the arrow keys move around a heat map.

function neighbour(cell, key) {
  const cells = [...cell.parentElement.children];
  const columns = getComputedStyle(cell.parentElement).gridTemplateColumns.split(" ").length;
  const at = cells.indexOf(cell);
  const to = {
    ArrowLeft: at - 1,
    ArrowRight: at + 1,
    ArrowUp: at - columns,
    ArrowDown: at + columns,
    Home: 0,
    End: cells.length - 1,
  }[key];
  return to === undefined ? null : (cells[to] ?? cell);
}

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input, select")) {
    return;
  }
  let next = null;
  if (event.key === "/") next = document.querySelector("input[type=search]");
  else if (event.target.matches(".map a")) next = neighbour(event.target, event.key);
  if (next) {
    event.preventDefault();
    next.focus();
  }
});
