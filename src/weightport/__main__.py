from weightport.cli.main import main

main()
