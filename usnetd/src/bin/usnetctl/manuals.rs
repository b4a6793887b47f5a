//! The man pages and shell completions, made from the programs' own descriptions of their options.

use std::fs;
use std::io;
use std::path::Path;

use clap::CommandFactory;
use clap_complete::Shell;

/// Lays them out below `share` as a package has them below `/usr/share`.
pub(crate) fn write(share: &Path) -> io::Result<()> {
    let directory = |path: &str| {
        let path = share.join(path);
        fs::create_dir_all(&path).map(|()| path)
    };
    for mut program in [usnetd::config::Flags::command(), crate::Options::command()] {
        let name = program.get_name().to_owned();
        let mut whole = program.clone().disable_help_subcommand(true);
        whole.build();
        let commands = whole.get_subcommands().filter(|it| !it.is_hide_set());
        for command in commands.chain([&whole]) {
            let page = clap_mangen::Man::new(command.clone()).section("8");
            let page = page.source(concat!("usnet ", env!("CARGO_PKG_VERSION")));
            page.generate_to(directory("man/man8")?)?;
        }
        for (shell, path, file) in [
            (Shell::Bash, "bash-completion/completions", name.clone()),
            (Shell::Zsh, "zsh/vendor-completions", format!("_{name}")),
            (
                Shell::Fish,
                "fish/vendor_completions.d",
                format!("{name}.fish"),
            ),
        ] {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut program, &name, &mut script);
            fs::write(directory(path)?.join(file), script)?;
        }
    }
    Ok(())
}
