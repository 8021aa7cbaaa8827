#!/bin/sh
# Usage: site.sh VENV
# Builds the manual into build/site, and fails on a broken link or anchor. The pages are copied to build/docs first,
# so that the changelog, which lies outside docs/, can be one of them.
set -eu

rm -rf build/docs build/site
mkdir -p build
cp -R docs build/docs
sed 's|](docs/|](|g' CHANGELOG.md > build/docs/changelog.md
# A repository's viewer needs a pipe escaped even in a table's code span, where Zensical would show the backslash.
find build/docs -name '*.md' -exec sed -i -e 's|\.\./CHANGELOG\.md|changelog.md|g' -e 's/\\|/|/g' {} +
PATH=$PWD/$1/bin:$PATH zensical build --clean --strict
echo "To read it: python3 -m http.server --bind 127.0.0.1 --directory build/site"
