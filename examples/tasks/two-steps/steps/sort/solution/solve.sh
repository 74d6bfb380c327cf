#!/bin/bash
sort -u words >answer
