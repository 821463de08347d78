//! Puts what the probes found into words.

use std::collections::BTreeMap;

use allfold::doctor::Finding;

const NAME_WIDTH: usize = 14;
const MAX_DIFFERENCES: usize = 40;

fn text(finding: &Finding) -> String {
    finding.outcome.clone().unwrap_or_else(|why| format!("FAILED: {why}"))
}

pub fn table(findings: &[Finding]) -> String {
    let row = |finding: &Finding| {
        let text = text(finding).replace('\n', &format!("\n{:NAME_WIDTH$}", ""));
        format!("{:NAME_WIDTH$}{text}\n", finding.name)
    };
    findings.iter().map(row).collect()
}

pub fn log_failures(rank: usize, findings: &[Finding]) {
    for Finding { name, outcome } in findings {
        if let Err(why) = outcome {
            crate::console::log(format_args!("rank {rank}: {name}: {why}"));
        }
    }
}

/// The lines that ranks from 1 on have and rank 0 has not, each once.
pub fn differences(first: &[Finding], others: &[Vec<Finding>]) -> String {
    let mut holders = BTreeMap::<_, Vec<usize>>::new();
    for (findings, rank) in others.iter().zip(1..) {
        for (theirs, ours) in findings.iter().zip(first) {
            let (name, ours) = (&theirs.name, text(ours));
            for line in text(theirs).lines().filter(|&line| !ours.lines().any(|own| own == line)) {
                holders.entry(format!("{name:NAME_WIDTH$}{line}")).or_default().push(rank);
            }
        }
    }
    if holders.is_empty() {
        return "\nAll ranks find the same.\n".to_owned();
    }
    let mut rows: Vec<_> = holders.into_iter().collect();
    rows.sort_by_key(|(_, ranks)| ranks[0]);
    let mut report = "\nWhere other ranks differ from rank 0:\n".to_owned();
    for (line, ranks) in rows.iter().take(MAX_DIFFERENCES) {
        report += &format!("{line}  ({})\n", name_ranks(ranks));
    }
    if rows.len() > MAX_DIFFERENCES {
        report += &format!("and {} more\n", rows.len() - MAX_DIFFERENCES);
    }
    report
}

fn name_ranks(ranks: &[usize]) -> String {
    match ranks {
        [only] => format!("rank {only}"),
        [first, .., last] if last - first + 1 == ranks.len() => format!("ranks {first}-{last}"),
        _ => format!("rank {} and {} more", ranks[0], ranks.len() - 1),
    }
}
