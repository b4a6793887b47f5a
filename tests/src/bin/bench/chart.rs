//! Draws the ratios to the kernel as bars.

use std::fmt::Write;

const LEFT: f64 = 210.0;
const WIDTH: f64 = 520.0;
const TOP: f64 = 44.0;
const ROW: f64 = 34.0;

/// One row's rates, as multiples of the kernel's.
pub(crate) struct Bar {
    pub(crate) name: &'static str,
    pub(crate) usnet: f64,
    pub(crate) responder: Option<f64>,
    pub(crate) target: Option<f64>,
}

pub(crate) fn draw(bars: &[Bar]) -> String {
    let all = bars
        .iter()
        .flat_map(|bar| [Some(bar.usnet), bar.target, bar.responder])
        .flatten();
    let (scale, bottom) = (
        WIDTH / all.fold(1.0, f64::max),
        TOP + ROW * bars.len() as f64,
    );
    let (kernel, width, height) = (LEFT + scale, LEFT + WIDTH + 50.0, bottom + 24.0);
    let mut svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif" font-size="12">
<rect width="100%" height="100%" fill="#fff"/>
<text x="{LEFT}" y="22">Rate over the kernel's: <tspan fill="#1f6fb5">■ usnet</tspan> <tspan fill="#888">■ no stack at all</tspan> <tspan fill="#c2410c">▲ target</tspan></text>
<path d="M{kernel:.0} {TOP}V{bottom}" stroke="#000" stroke-dasharray="3"/>
<text x="{kernel:.0}" y="{}" text-anchor="middle">kernel</text>
"##,
        bottom + 14.0
    );
    for (place, bar) in bars.iter().enumerate() {
        let (top, name) = (TOP + ROW * place as f64, bar.name);
        let _ = writeln!(
            svg,
            r#"<text x="{}" y="{}" text-anchor="end">{name}</text>"#,
            LEFT - 8.0,
            top + 16.0
        );
        for (ratio, top, colour) in [
            (Some(bar.usnet), top + 2.0, "#1f6fb5"),
            (bar.responder, top + 16.0, "#888"),
        ] {
            let Some(ratio) = ratio else { continue };
            let (length, base) = (ratio * scale, top + 10.0);
            let _ = writeln!(
                svg,
                r#"<g fill="{colour}"><rect x="{LEFT}" y="{top}" width="{length:.0}" height="12"/><text x="{:.0}" y="{base}">{ratio:.2}</text></g>"#,
                LEFT + length + 4.0
            );
        }
        let Some(target) = bar.target else { continue };
        let mark = LEFT + target * scale;
        let _ = writeln!(
            svg,
            r##"<path d="M{mark:.0} {}l5 9h-10z" fill="#c2410c"/>"##,
            top + 12.0
        );
    }
    svg + "</svg>\n"
}
