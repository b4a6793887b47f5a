//! Medians, percentiles, and how they are printed.

pub(crate) fn percentile(mut values: Vec<f64>, share: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    let index = share * (values.len() - 1) as f64;
    (values[index.floor() as usize] + values[index.ceil() as usize]) / 2.0
}

pub(crate) fn median(values: Vec<f64>) -> f64 {
    percentile(values, 0.5)
}

/// Formats a number with two decimals below 10, one below 100, and otherwise none.
pub(crate) fn short(value: f64) -> String {
    let decimals = [100.0, 10.0]
        .iter()
        .filter(|&&least| value.abs() < least)
        .count();
    format!("{value:.decimals$}")
}

/// The median, with the lowest and the highest.
pub(crate) fn summary(values: Vec<f64>) -> String {
    let [low, middle, high] = [0.0, 0.5, 1.0].map(|share| short(percentile(values.clone(), share)));
    match values.len() {
        1 => middle,
        _ => format!("{middle} ({low} to {high})"),
    }
}

/// Prints a row that compares the kernel with usnet.
pub(crate) fn row(name: &str, unit: &str, [kernel, usnet]: [Vec<f64>; 2]) {
    let ratio = median(usnet.clone()) / median(kernel.clone());
    println!(
        "| {name} | {unit} | {} | {} | {ratio:.2} |",
        summary(kernel),
        summary(usnet)
    );
}
