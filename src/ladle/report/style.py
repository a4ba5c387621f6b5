"""The page's style sheet."""

STYLE = """
:root {
  color-scheme: light dark;
  --page: #f6f5f2; --card: #fff; --ink: #1d2129; --soft: #626975; --rule: #e4e3df;
  --right: #16794c; --wrong: #c0362c; --colour: #2f6fde;
}
@media (prefers-color-scheme: dark) {
  :root {
    --page: #14161a; --card: #1e2127; --ink: #e8eaee; --soft: #9ba3b0; --rule: #32363f;
    --right: #5cc795; --wrong: #ff8a80; --colour: #6b9dfa;
  }
}
.c0 { --colour: #4f86e8 } .c1, #waiting { --colour: #e08a1e } .c2, #batch-size { --colour: #2a9d7c }
.c3, #echo { --colour: #9467d8 } .c4, #losses { --colour: #d9596c } .c5 { --colour: #3aa9c9 }
.c6 { --colour: #9aa532 } .c7 { --colour: #8a8f99 }

* { box-sizing: border-box; margin: 0; padding: 0; min-width: 0 }
body { background: var(--page); color: var(--ink); font: 15px/1.45 system-ui, sans-serif }
main { max-width: 1120px; margin: auto; padding: clamp(14px, 4vw, 40px); overflow-wrap: anywhere }
h1 { font-size: clamp(22px, 5vw, 30px); line-height: 1.2; margin-bottom: 6px }
h2 { font-size: 19px; margin: 32px 0 12px }
h3 { font-size: 15px }
p, dt { color: var(--soft); font-size: 13px }
section > p { margin: 12px 0 }
code { font: 12px ui-monospace, monospace }
.right { color: var(--right) } .wrong { color: var(--wrong) }

.card, #headline div {
  background: var(--card); border: 1px solid var(--rule); border-radius: 10px;
  padding: 14px 16px; break-inside: avoid;
}
#headline { display: flex; flex-wrap: wrap; gap: 12px; margin-top: 22px }
#headline div {
  display: flex; flex: 1 1 130px; flex-direction: column-reverse; justify-content: start;
}
dd { font-size: clamp(18px, 4vw, 25px); font-weight: 650 }
.cards { display: flex; flex-wrap: wrap; gap: 12px }
.cards .card { flex: 1 1 max(340px, 40%) }

.plot { position: relative; height: 150px; margin: 20px 14px 26px 38px; font-size: 11px }
.plot svg { display: block; width: 100%; height: 100%; overflow: visible }
.plot svg * { vector-effect: non-scaling-stroke }
.plot span { position: absolute; color: var(--soft); white-space: nowrap }
.x { top: calc(100% + 9px); transform: translateX(-50%) }
.y { right: calc(100% + 7px); transform: translateY(50%) }
.rule { stroke: var(--rule) }
.area { fill: var(--colour); opacity: .13 }
.band { fill: var(--colour); stroke: var(--card) }
polyline { fill: none; stroke: var(--colour); stroke-width: 2; stroke-linejoin: round }
rect { fill: var(--ink); opacity: 0 } rect:hover { opacity: .08 }
.legend { display: flex; flex-wrap: wrap; gap: 2px 14px; padding-top: 6px; font-size: 12px }
.legend li { list-style: none }
.legend li::before {
  content: ""; display: inline-block; width: 9px; height: 9px; margin-right: 5px;
  border-radius: 2px; background: var(--colour);
}

table { width: 100%; margin-top: 12px; border-spacing: 0 7px; font-size: 13px; white-space: nowrap }
th { font-weight: 400; text-align: left }
td { padding-left: 12px; text-align: right }
td:first-of-type { width: 100% }
td div { height: 14px; min-width: 2px; border-radius: 3px; background: var(--colour) }

#hardest {
  --least: min(280px, 100%);
  display: grid; grid-template-columns: repeat(auto-fill, minmax(var(--least), 1fr)); gap: 12px;
}
#hardest:has(img) { --least: clamp(130px, 14vw, 160px) }
#hardest:has(.photo) { --least: clamp(130px, 20vw, 200px) }
#hardest li { list-style: none; padding: 10px 12px }
header {
  display: flex; flex-wrap: wrap; justify-content: space-between; gap: 0 8px;
  margin-bottom: 6px; font-size: 13px;
}
header span { color: var(--soft) }
.pictures { display: flex; gap: 4px; margin-bottom: 6px }
img {
  flex: 1; width: 0; aspect-ratio: 1; max-height: 240px; object-fit: contain; border-radius: 5px;
}
.tiny { image-rendering: pixelated }
bdi { color: var(--ink); white-space: pre-wrap }
p span { margin-right: 6px } p b { margin-left: 6px; font-weight: 600 }
#failures p + p { margin-top: 6px }
"""
