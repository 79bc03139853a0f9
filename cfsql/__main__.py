from cfsql.cli import main

main()
