import sys

from offtarget.cli import main

sys.exit(main())
