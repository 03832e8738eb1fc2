from meanflow_serve.cli import main

main()
