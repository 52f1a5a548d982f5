from rota._cli.main import main

main()
