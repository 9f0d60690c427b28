from e2b_compat.cli.main import main

main()
