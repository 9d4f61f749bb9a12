fn main() -> std::process::ExitCode {
    pmuscope::cli::main()
}
