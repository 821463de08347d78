//! The GPUs that this process can use.

use allfold::doctor::{Finding, gpu_names};

/// Lists the GPUs. Having none is not a failure, since everything but CUDA works without one.
pub fn finding() -> Finding {
    let text = match gpu_names() {
        Ok(names) if names.is_empty() => "none: the driver finds no device".to_owned(),
        Ok(names) => {
            let line = |(ordinal, name)| format!("cuda:{ordinal} is {name}");
            names.iter().enumerate().map(line).collect::<Vec<_>>().join("\n")
        }
        Err(why) => format!("none: {why}"),
    };
    Finding { name: "CUDA".to_owned(), outcome: Ok(text) }
}
