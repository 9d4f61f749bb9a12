// The contended cache lines of a memory profile, with the code and the variables at each offset.

function cacheLineTable({ uses }, view) {
  const rows = uses.map((use) => [
    code(`+0x${use.offset.toString(16)}`),
    use.store ? "store" : "load",
    figure(formatNumber(use.samples)),
    figure(formatNumber(use.contended)),
    [functionLink(use.function, view), faint(` +0x${use.code.toString(16)}`)],
    longName(use.variable ?? ""),
  ]);
  return table(["Offset", "Operation", "Samples", "Contended", "Function", "Variable"], rows);
}

function drawCacheLines({ contention, shown }, view) {
  if (!contention) {
    fill("cachelines");
    return;
  }
  const title = (line, index) => {
    const place = [line.address_space, line.cgroup].filter(Boolean).join(" in ");
    return paragraph(`Line ${index + 1}: ${formatNumber(line.contended)} contended hits `, longName(faint(place)));
  };
  fill(
    "cachelines",
    heading("Contended cache lines", formatSpan(shown.span)),
    contention.absence && paragraph(faint(sentence(contention.absence))),
    contention.lines.flatMap((line, index) => [title(line, index), cacheLineTable(line, view)]),
  );
}
