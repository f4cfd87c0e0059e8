//! Summaries of samples. Each needs at least one sample.

/// The sample below which `fraction` of them lie, by nearest rank.
pub fn percentile(samples: &[f64], fraction: f64) -> f64 {
    let rank = (samples.len() as f64 * fraction).ceil() as usize;
    sorted(samples)[rank.max(1) - 1]
}

pub fn median(samples: &[f64]) -> f64 {
    let sorted = sorted(samples);
    sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2])
}

pub fn geometric_mean(samples: &[f64]) -> f64 {
    (samples.iter().map(|sample| sample.ln()).sum::<f64>() / samples.len() as f64).exp()
}

fn sorted(samples: &[f64]) -> Vec<f64> {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted
}
