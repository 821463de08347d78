//! The `allfold` executable.

use std::env;
use std::process::ExitCode;

fn main() -> ExitCode {
    // Without /proc there is no `current_exe`, but PATH may still know us.
    let program = env::current_exe().unwrap_or_else(|_| "allfold".into());
    let itself = vec![program.into_os_string()];
    ExitCode::from(allfold_cli::main(itself, env::args_os().skip(1).collect()))
}
