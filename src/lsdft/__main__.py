from lsdft.cli import main

main()
