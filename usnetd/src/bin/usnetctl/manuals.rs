//! `manuals`: generates the man pages and shell completions of both programs from their clap
//! definitions.

use std::fs;
use std::io;
use std::path::Path;

use clap::CommandFactory;
use clap_complete::Shell;
use usnetd::config::Flags;

use crate::options::Options;

/// Writes the files below `share`, in the layout of `/usr/share`.
pub(crate) fn write(share: &Path) -> io::Result<()> {
    let directory = |path: &str| {
        let path = share.join(path);
        fs::create_dir_all(&path).map(|()| path)
    };
    for mut program in [Flags::command(), Options::command()] {
        let name = program.get_name().to_owned();
        let mut top_level = program.clone().disable_help_subcommand(true);
        top_level.build();
        let commands = top_level.get_subcommands().chain([&top_level]);
        for command in commands.filter(|command| !command.is_hide_set()) {
            let page = clap_mangen::Man::new(command.clone()).section("8");
            let page = page.source(concat!("usnet ", env!("CARGO_PKG_VERSION")));
            page.generate_to(directory("man/man8")?)?;
        }
        let (zsh, fish) = (format!("_{name}"), format!("{name}.fish"));
        for (shell, path, file) in [
            (Shell::Bash, "bash-completion/completions", name.clone()),
            (Shell::Zsh, "zsh/vendor-completions", zsh),
            (Shell::Fish, "fish/vendor_completions.d", fish),
        ] {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut program, &name, &mut script);
            fs::write(directory(path)?.join(file), script)?;
        }
    }
    Ok(())
}
